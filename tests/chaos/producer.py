"""One producer process: adds its share of the tasks at an even pace."""

import json
import sys
import time
from random import Random

from queued import Queue, QueuedError
from tests.chaos import journal
from tests.chaos.sabotage import PRODUCER_SABOTAGES
from tests.chaos.signals import Sender
from tests.chaos.tenants import Debouncer
from tests.chaos.workflows import Adder
from tests.chaos.workload import WORKLOADS, family, lengthen


def produce(url, name, seed, workload, tasks, work_seconds, seconds, lease, debounces, sabotage):
    random, queue = Random(f"{seed} {name}"), Queue(url)
    sender = Sender(queue)
    if sabotage in PRODUCER_SABOTAGES:
        PRODUCER_SABOTAGES[sabotage]()
    threads = [Debouncer(queue, name, seed)] if debounces else []
    threads += [Adder(queue, seed)] if debounces and workload == "mixed" else []
    print("ready", flush=True)
    sys.stdin.read()
    for thread in threads:
        thread.start()
    began, added, number = time.monotonic(), 0, 0
    while added < tasks:
        time.sleep(max(0, began + seconds * added / tasks - time.monotonic()))
        number += 1
        call = f"{name}.{number}"
        batch = WORKLOADS[workload](random, call, lease)
        if work_seconds and number % 4:
            lengthen(random, batch, work_seconds)
        sender.before_add(number, batch)
        journal.write("adding", call, batch)
        try:
            ids = queue.add_many(batch) if len(batch) > 1 else [queue.add(**batch[0])]
        except QueuedError as error:
            journal.write("refused", call, str(error))
            time.sleep(0.2)
        else:
            journal.write("added", call, ids)
            added += sum(1 for task in batch for _ in family(task))
    sender.finish()
    for thread in threads:
        thread.finish()


if __name__ == "__main__":
    produce(**json.loads(sys.argv[1]))
