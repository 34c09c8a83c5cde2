"""Work that is done is not repeated, and work that never ran is no success."""

import functools

import pytest

from queued import testing
from queued.services.runner import NeverRan

SERVICES = """
    from probes import note
    from queued import service

    @service("mail")
    def mail():
        note("start")

    @service("mail.async")
    async def mail_async():
        note("start")

    service("mail.shared", shared=True)(mail)
    service("mail.async.shared", shared=True)(mail_async)
    service("mail.transactional", transactional=True, max_executions=2)(mail)
"""
TRACER = """
    from opentelemetry import trace
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

    class Broken(SpanProcessor):
        def on_end(self, span):
            raise ConnectionError("no collector")

    provider = TracerProvider()
    provider.add_span_processor(Broken())
    trace.set_tracer_provider(provider)
"""
HOOK = """
    import contextlib

    @contextlib.{manager}
    {prefix}def around(task):
        yield
        raise ConnectionError("no metrics")
"""


@pytest.mark.any_database
@pytest.mark.parametrize(
    ("prefix", "manager"), [("", "contextmanager"), ("async ", "asynccontextmanager")]
)
def test_a_hook_that_raises_after_the_service_does_not_repeat_it(project, prefix, manager):
    project.add_services(SERVICES)
    project.write("hooks.py", HOOK.format(prefix=prefix, manager=manager))
    project.configure(hooks={"around_task": "hooks:around"}, defaults={"backoff": 0})
    models = ["mail", "mail.async", "mail.shared", "mail.async.shared"]
    ids = [project.queue.add(model) for model in models]
    rolled_back = project.queue.add("mail.transactional")

    project.drain()

    assert sorted(project.starts()) == [*ids, rolled_back, rolled_back]
    for task in map(project.queue.get, ids):
        assert (task.status, task.final, task.error_type) == ("Error", True, "ConnectionError")
        assert "after the service had returned" in task.error


@pytest.mark.any_database
def test_a_span_processor_that_raises_does_not_repeat_a_task(project):
    project.add_services(SERVICES)
    project.add_services(TRACER, module="tracer")
    project.configure(tracing=True)
    ids = [project.queue.add(model) for model in ("mail", "mail.async.shared")]

    processor = project.drain(env={"OTEL_TRACES_EXPORTER": "none"})

    assert project.starts() == ids
    assert project.queue.count(status="Complete") == 2
    assert "no collector" in processor.stderr


def decorated(function):
    return functools.wraps(function)(lambda: function())


def generator():
    yield


async def async_generator():
    yield


async def send():
    pass


async def forgets_await():
    return send()


@pytest.mark.parametrize(
    "service", [decorated(generator), decorated(async_generator), forgets_await]
)
def test_work_that_is_returned_without_having_run_is_a_failure(service):
    with pytest.raises(NeverRan):
        testing.run(service)
