"""Acts as manage.py. `enqueue COUNT` prints the rate of its adds; `fill COUNT` commits once."""

import os
import sys
import time
from contextlib import nullcontext

import django
from django.core.management import execute_from_command_line
from django.db import transaction


def enqueue(count: int) -> float:
    from benchmarks.django_site.tasks import record

    record.enqueue(0)  # It connects, and is not timed.
    start = time.monotonic()
    for number in range(1, count):
        record.enqueue(number)
    return (count - 1) / (time.monotonic() - start)


if __name__ == "__main__":
    os.environ["DJANGO_SETTINGS_MODULE"] = "benchmarks.django_site.settings"
    if sys.argv[1] in ("enqueue", "fill"):
        django.setup()
        with transaction.atomic() if sys.argv[1] == "fill" else nullcontext():
            print(enqueue(int(sys.argv[2])))
    else:
        execute_from_command_line()
