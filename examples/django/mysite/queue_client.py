from django.conf import settings

from queued import Queue

queue = Queue.from_config(settings.BASE_DIR / "queued.toml")
