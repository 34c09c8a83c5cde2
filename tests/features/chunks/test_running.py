"""Chunks under a processor, in every kind of worker."""

import os
import signal
import sys

import pytest

from tests.support.waiting import wait_until

SERVICES = """
import asyncio

from probes import note, pass_gate
from queued import service

def push(payloads):
    note("call", numbers=[each["n"] for each in payloads])
    for each in payloads:
        if "gate" in each:
            pass_gate(each["gate"])
    return [each["n"] for each in payloads]

service("sync", chunk=3, chunk_wait="1h")(lambda payloads: push(payloads))
service("shared.sync", chunk=3, chunk_wait="1h", shared=True)(lambda payloads: push(payloads))
service("soon", chunk=100, chunk_wait="0.3s", backoff=0)(lambda payloads: push(payloads))
service("limited", chunk=20, limit="api")(lambda payloads: push(payloads))

@service("shared.async", chunk=3, chunk_wait="1h", shared=True)
async def shared_async(payloads):
    return await asyncio.to_thread(push, payloads)
"""
COMMAND = "import json, sys; print(json.dumps([each['n'] for each in json.load(sys.stdin)]))"


@pytest.fixture(scope="module")
def running(module_project):
    module_project.add_services(SERVICES)
    command = {"command": [sys.executable, "-c", COMMAND], "chunk": 3, "chunk_wait": "1h"}
    module_project.configure(services={"command": command}, limits={"api": {"rate": "5/s"}})
    module_project.start()
    return module_project


def add(project, model, numbers, **payload):
    return project.queue.add_many(
        {"model": model, "payload": {"n": n, **payload}, "run_category": f"{model}:{n}"}
        for n in numbers
    )


@pytest.mark.every_database
@pytest.mark.parametrize("model", ["sync", "shared.sync", "shared.async", "command"])
def test_a_chunk_waits_until_it_is_full(running, model):
    ids = add(running, model, [1, 2])
    wait_until(lambda: running.queue.details(ids[0]).waiting_for.reason == "chunk")
    assert "to fill a chunk" in running.invoke("show", ids[1]).stdout
    ids += add(running, model, [3])
    assert [running.wait_for(each, "Complete").result for each in ids] == [1, 2, 3]


def test_a_chunk_that_is_not_full_starts_after_its_wait(running):
    tasks = [running.wait_for(each, "Complete") for each in add(running, "soon", [1, 2])]
    assert running.journal("call", id=tasks[0].id)[0]["numbers"] == [1, 2]
    assert (tasks[0].first_processed - tasks[0].created).total_seconds() >= 0.29


def test_cancelling_one_task_does_not_stop_the_others_but_cancelling_all_does(running):
    ids = add(running, "soon", [11, 12], gate="one")
    wait_until(lambda: running.journal("call", id=ids[0]))
    running.queue.cancel(ids[:1])
    others = add(running, "soon", [13, 14], gate="never")
    wait_until(lambda: running.journal("call", id=others[0]))
    running.queue.cancel(others)
    for each in others:
        running.wait_for(each, "Cancelled")
    running.open_gate("one")
    assert running.wait_for(ids[1], "Complete").number_of_trials == 1


@pytest.mark.every_database
def test_after_a_crash_the_tasks_are_retried_in_halves(running):
    ids = add(running, "soon", range(21, 25), gate="crash")
    (call,) = wait_until(lambda: running.journal("call", id=ids[0]))
    os.kill(call["pid"], signal.SIGKILL)
    wait_until(lambda: running.queue.history(ids[-1]))
    running.open_gate("crash")
    assert [running.wait_for(each, "Complete").number_of_trials for each in ids] == [2] * 4
    calls = [each["numbers"] for each in running.journal("call") if each["id"] in ids]
    assert sorted(calls[1:]) == [[21, 22], [23, 24]]


@pytest.mark.every_database
def test_chunks_stay_full_while_their_categories_wait_for_a_limit(running):
    ids = add(running, "limited", range(200))
    for each in ids:
        running.wait_for(each, "Complete")
    assert len([each for each in running.journal("call") if each["id"] in ids]) <= 12
