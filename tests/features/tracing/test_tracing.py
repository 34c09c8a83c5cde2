"""Traces, from the real SDK to a real OTLP receiver."""

import asyncio
import os
import sys

import pytest
from opentelemetry.sdk.trace import TracerProvider

from queued import AsyncQueue, Queue
from tests.support.otlp import Receiver
from tests.support.processes import json_lines
from tests.support.programs import require_program

TRACE, SPAN = "ab" * 16, "cd" * 8
PARENT = {"traceparent": f"00-{TRACE}-{SPAN}-01"}

SERVICES = """
    import asyncio, logging, os, time
    from opentelemetry import trace
    from queued import Task, service

    @service("parent")
    def parent(task: Task):
        logging.getLogger("shop").warning("splitting")
        with trace.get_tracer("shop").start_as_current_span("query"):
            trace.get_current_span().set_attribute("rows", 3)
        task.add_child("fail", {"times": 1})
        for model in task.payload["children"]:
            task.add_child(model)

    @service("slow", timeout=0.3, max_executions=1, on_failure="echo")
    def slow():
        with trace.get_tracer("shop").start_as_current_span("before the timeout"):
            pass
        time.sleep(60)

    @service("crash", max_executions=1)
    def crash():
        os._exit(3)

    @service("shared.slow", shared=True, timeout=0.3, max_executions=1)
    async def shared_slow():
        await asyncio.sleep(60)

    @service("shared.crash", shared=True, max_executions=1)
    def shared_crash():
        os._exit(3)
"""
WEB = """
    from flask import Flask
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from queued import Queue

    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))
    app = Flask("web")

    @app.post("/")
    @provider.get_tracer("web").start_as_current_span("POST /")
    def view():
        children = ["slow", "crash", "php", "shared.slow", "shared.crash"]
        return str(Queue.from_config().add("parent", {"children": children}))

    assert app.test_client().post("/").status_code == 200
"""
OWN_PROVIDER = """
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor

    provider = TracerProvider(resource=Resource({"service.name": "own"}))
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
"""
DRAIN = "import queued; queued.testing.drain(queued.Queue.from_config(), raise_errors=False)"


@pytest.fixture
def receiver(project):
    with Receiver() as receiver:
        project.env = {k: v for k, v in project.env.items() if "OTEL_" not in k} | receiver.env
        project.configure(tracing=True, defaults={"backoff": 0})
        project.add_services(SERVICES)
        yield receiver


def python(project, *args):
    process = project.spawn(*args, program=sys.executable)
    assert process.wait() == 0, process.stderr


def errors(spans):
    return [span.attributes.get("error.type") if span.failed else None for span in spans]


def test_one_trace_runs_from_a_request_through_a_tree(project, receiver):
    php = [str(require_program("php")), "-r", "echo getenv('TRACEPARENT');"]
    project.configure(services={"php": {"command": php}})
    python(project, project.write("web.py", WEB))

    log = json_lines(project.drain().stderr)

    [request], [parent] = receiver.named("POST /"), receiver.named("process parent")
    assert {span.trace for span in receiver.spans} == {request.trace}
    assert (parent.parent, parent.kind, parent.service) == (
        request.id,
        "SPAN_KIND_CONSUMER",
        "shop",
    )
    assert parent.attributes["messaging.message.id"] == "1"
    assert [(s.parent, s.attributes) for s in receiver.named("query")] == [(parent.id, {"rows": 3})]
    expected = {
        "fail": ["ValueError", None],
        "slow": ["Timeout"],
        "crash": ["WorkerDied"],
        "php": [None],
        "shared.slow": ["Timeout"],
        "shared.crash": ["Interrupted"],
        "echo": [None],
    }
    trials = {model: receiver.named(f"process {model}") for model in expected}
    assert {model: errors(spans) for model, spans in trials.items()} == expected
    assert {span.parent for spans in trials.values() for span in spans} == {parent.id}
    assert trials["slow"][0].seconds >= 0.3
    assert receiver.named("before the timeout")[0].parent == trials["slow"][0].id
    [command] = project.queue.list(model="php")
    assert command.result.startswith(f"00-{request.trace}-{trials['php'][0].id}-")
    about_tasks = [line for line in log if line["event"].startswith(("task ", "splitting"))]
    assert {line["trace_id"] for line in about_tasks if "span_id" in line} == {request.trace}
    traced = {line["event"] for line in about_tasks if "trace_id" in line}
    assert traced >= {"splitting", "task complete", "task failed"}


@pytest.mark.any_database
def test_a_task_without_a_valid_context_begins_a_trace(project, receiver):
    for bad in "nonsense", 7, f"00-{'0' * 32}-{SPAN}-01", f"00-{TRACE}-{SPAN}-01\0":
        project.queue.add("echo", meta_data={"traceparent": bad})
    project.queue.add("echo", meta_data={"traceparent": f"00-{TRACE}-{SPAN}-00"})  # not sampled
    project.queue.add("fail", {"times": 1})

    project.drain()

    assert project.queue.count(status="Complete") == 6
    assert [span.parent for span in receiver.named("process echo")] == [""] * 4
    first, retry = receiver.named("process fail")
    assert (retry.trace, retry.parent) == (first.trace, first.id)


@pytest.mark.any_database
def test_a_takeover_makes_the_span_of_an_interrupted_trial(project, receiver):
    task_id = project.queue.add("block", meta_data=PARENT)
    first = project.start()
    project.wait_for_start(task_id)
    first.popen.kill()
    first.wait()
    project.open_gate()

    project.drain("--wait-for-lock")

    spans = receiver.named("process block")
    assert errors(spans) == ["Interrupted", None]
    assert {(span.trace, span.parent) for span in spans} == {(TRACE, SPAN)}


@pytest.mark.any_database
@pytest.mark.parametrize("where", ["worker", "in process", "in process, by variables"])
def test_a_provider_of_the_application_gets_the_spans(project, receiver, where):
    project.write("own.py", "" if "variables" in where else OWN_PROVIDER)
    project.configure(imports=["own", "probes", "services"])
    project.queue.add("parent", {"children": []}, meta_data=PARENT)

    project.drain() if where == "worker" else python(project, "-c", DRAIN)

    [parent], trials = receiver.named("process parent"), receiver.named("process fail")
    assert (parent.trace, parent.parent) == (TRACE, SPAN)
    assert parent.service == ("shop" if "variables" in where else "own")
    assert errors(trials) == ["ValueError", None]
    assert {span.parent for span in trials} == {parent.id}


@pytest.mark.any_database
@pytest.mark.parametrize("fault", ["silent", "down"])
def test_a_failing_receiver_holds_up_neither_tasks_nor_the_exit(project, receiver, fault):
    receiver.answering.clear() if fault == "silent" else receiver.__exit__()
    project.queue.add_many([{"model": "echo"}] * 50)

    # Waiting for the exporter even once would outlast the test.
    project.drain(env={"OTEL_EXPORTER_OTLP_TIMEOUT": "3600", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "1"})

    assert project.queue.count(status="Complete") == 50
    assert len(receiver.spans) == (fault == "silent")


@pytest.mark.any_database
def test_each_way_of_adding_stores_the_current_context(database_url):
    async def add():
        async with AsyncQueue(database_url, tracing=True) as queue:
            await queue.add("a")

    with Queue(database_url, tracing=True) as queue, Queue(database_url) as untraced:
        with TracerProvider().get_tracer("test").start_as_current_span("request") as span:
            queue.add("a")
            queue.add_many([{"model": "a"}])
            queue.add_stream([{"model": "a"}])
            asyncio.run(add())
            queue.add("a", meta_data={"tenant": 7})
            queue.add("a", meta_data=PARENT)
            untraced.add("a")
        queue.add("a")
        stored = [task.meta_data for task in queue.list()]

    ids = span.get_span_context()
    current = {"traceparent": f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}"}
    assert stored == [current] * 4 + [current | {"tenant": 7}, PARENT, {}, {}]


@pytest.mark.any_database
def test_with_tracing_off_no_process_imports_opentelemetry(project):
    # It hides the real package, so any import of it fails.
    trap = project.write("trap/opentelemetry/__init__.py", "raise ImportError")
    paths = filter(None, [str(trap.parents[1]), project.env.get("PYTHONPATH")])
    project.env |= {"PYTHONPATH": os.pathsep.join(paths), "OTEL_TRACES_EXPORTER": "none"}
    project.configure(services={"fail": {"shared": True}})
    project.queue.add("fail", {"times": 0}, meta_data=PARENT)
    project.run("add", "echo")
    project.drain()
    project.queue.add("echo")
    python(project, "-c", DRAIN)
    assert project.queue.count(status="Complete") == 3

    project.configure(tracing=True)
    refused = project.run("processor", "--stop-when-empty", exit_code=None)

    assert refused.returncode and "queued[otel]" in refused.stderr
    assert "Traceback" not in refused.stderr
