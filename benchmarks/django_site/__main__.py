"""Acts as manage.py. `enqueue COUNT` adds tasks with a commit each, and prints their rate."""

import os
import sys
import time

import django
from django.core.management import execute_from_command_line


def enqueue(count: int) -> float:
    django.setup()
    from benchmarks.django_site.tasks import record

    record.enqueue(0)  # It connects, and is not timed.
    start = time.monotonic()
    for number in range(1, count):
        record.enqueue(number)
    return (count - 1) / (time.monotonic() - start)


if __name__ == "__main__":
    os.environ["DJANGO_SETTINGS_MODULE"] = "benchmarks.django_site.settings"
    if sys.argv[1] == "enqueue":
        print(enqueue(int(sys.argv[2])))
    else:
        execute_from_command_line()
