"""Each task starts from the context that imports, hooks and constructors have left."""

import decimal
from contextvars import ContextVar

import pytest

from queued import Processor, testing

pytestmark = pytest.mark.any_database

STATE = """
    import contextvars, decimal

    tenant = contextvars.ContextVar("tenant", default=None)
    region = contextvars.ContextVar("region", default=None)
    carrier = contextvars.ContextVar("carrier", default=None)
    rates = contextvars.ContextVar("rates", default=None)

    async def start():
        region.set("eu")
"""
LATE = """
    import decimal, state

    state.rates.set("loaded")
    decimal.getcontext().rounding = decimal.ROUND_UP
"""
SERVICES = """
    import asyncio, decimal
    from concurrent.futures import ThreadPoolExecutor

    import structlog
    from opentelemetry import baggage, context

    from queued import service
    from state import carrier, rates, region, tenant

    decimal.getcontext().prec = 20
    pool = ThreadPoolExecutor(1)

    def look():
        return {
            "variables": [each.get() for each in (tenant, region, carrier, rates)],
            "price": str(7 * decimal.Decimal("19.90")),
            "decimal": [decimal.getcontext().prec, decimal.getcontext().rounding],
            "log": structlog.contextvars.get_contextvars(),
            "baggage": dict(baggage.get_all()),
        }

    def spoil():
        tenant.set("acme")
        region.set("us")
        decimal.getcontext().prec = 2
        structlog.contextvars.bind_contextvars(tenant="acme")
        context.attach(baggage.set_baggage("tenant", "acme"))

    class Work:
        def __init__(self):
            carrier.set("post")

        def execute(self, payload):
            seen = look() | {"job": pool.submit(tenant.get).result()}
            spoil()
            pool.submit(spoil).result()
            import late
            return seen | {"after_import": rates.get()}

    class AsyncWork(Work):
        async def execute(self, payload):
            await asyncio.sleep(0)
            return super().execute(payload)

    service("sync")(Work)
    service("async")(AsyncWork)
    service("transactional", transactional=True)(Work)

    def collect(payload, seen):
        seen["ids"].append(payload["n"])
        return seen
"""
FIRST = {
    "variables": [None, "eu", "post", None],
    "price": "139.30",
    "decimal": [20, "ROUND_HALF_EVEN"],
    "log": {},
    "baggage": {},
    "job": None,
    "after_import": "loaded",
}
LATER = FIRST | {"variables": [None, "eu", "post", "loaded"], "decimal": [20, "ROUND_UP"]}


@pytest.fixture(autouse=True)
def _services(project):
    project.write("state.py", STATE)
    project.write("late.py", LATE)
    project.add_services(SERVICES)
    processor = {"workers": 1, "shared_workers": 1}
    project.configure(processor=processor, hooks={"worker_start": "state:start"})
    with decimal.localcontext():
        yield


@pytest.mark.parametrize(
    ("model", "shared"),
    [("sync", False), ("async", False), ("transactional", False), ("sync", True), ("async", True)],
)
def test_a_worker_keeps_only_what_was_set_up(project, model, shared):
    project.configure(defaults={"shared": shared})
    ids = [project.queue.add(model) for _ in range(3)]

    project.drain()

    assert [project.queue.wait(each) for each in ids] == [FIRST, LATER, LATER]


@pytest.mark.parametrize("model", ["sync", "async", "transactional"])
def test_so_does_the_callers_process(project, queue, model):
    ids = [queue.add(model) for _ in range(3)]

    with Processor(queue) as processor:
        processor.execute(processor.get_task())
    testing.drain(queue)

    # Only a worker looks after the threads of an application's own pool.
    assert [queue.wait(each) | {"job": None} for each in ids] == [FIRST, LATER, LATER]
    assert decimal.getcontext().prec == 20


def test_shared_tasks_that_start_together_all_see_what_the_constructor_set(project):
    project.configure(defaults={"shared": True})
    tasks = [{"model": "async", "run_category": str(n)} for n in range(5)]
    ids = project.queue.add_many(tasks)

    project.drain()

    assert {project.queue.wait(each)["variables"][2] for each in ids} == {"post"}


def test_a_task_cannot_change_the_args_of_the_next(project):
    settings = {"target": "services:collect", "args": {"seen": {"ids": []}}}
    project.configure(services={"collect": settings})
    ids = [project.queue.add("collect", {"n": n}) for n in range(2)]

    project.drain()

    assert [project.queue.wait(each) for each in ids] == [{"ids": [0]}, {"ids": [1]}]


def test_run_gives_a_service_the_tests_context_and_args_and_takes_nothing_back():
    tenant = ContextVar("tenant")
    tenant.set("test")
    seen = []

    def switch(payload, seen):
        seen.append(tenant.get())
        tenant.set("acme")
        decimal.getcontext().prec = 2

    testing.run(switch, args={"seen": seen})

    assert (seen, tenant.get(), decimal.getcontext().prec) == (["test"], "test", 28)
