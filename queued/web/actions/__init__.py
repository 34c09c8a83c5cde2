"""Everything that changes the queue. GET asks, with the count; POST to that address does it."""

from flask import Blueprint

from queued.web.actions import categories, tasks

blueprint = Blueprint("actions", __name__)
for _view in tasks.retry, tasks.cancel, categories.pause, categories.resume:
    blueprint.add_url_rule(f"/{_view.__name__}", view_func=_view, methods=["GET", "POST"])
