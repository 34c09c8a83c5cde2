"""Every way of declaring a service, run by one processor."""

import json

import pytest

pytestmark = pytest.mark.any_database

DECORATED = """
    import asyncio
    import enum
    import sys

    from queued import current_task, service

    @service("counter")
    class Counter:
        def __init__(self):
            self.calls = 0

        def execute(self, payload):
            self.calls += 1
            return self.calls

    @service("unbuildable")
    class Unbuildable:
        def __init__(self):
            raise KeyError("no licence")

        def execute(self, payload): ...

    loops = set()

    @service("coroutine")
    async def coroutine(payload):
        await asyncio.sleep(0)
        loops.add(asyncio.get_running_loop())
        return {"loops": len(loops), "id": current_task().id}

    @service("async.class")
    class AsyncClass:
        async def execute(self, payload):
            return payload

    @service("AppBundle\\\\Services\\\\Label")
    def label(payload):
        return False

    @service("modules")
    def modules(payload: dict[str, object]):
        return list(sys.modules)

    Name = enum.StrEnum("Name", {"PARENT": "enum.parent", "CHILD": "echo"})
    Level = enum.IntEnum("Level", "HIGH")

    @service(Name.PARENT, max_executions=Level.HIGH)
    def enum_parent(payload):
        current_task().add_child(Name.CHILD, run_category=Name.CHILD, priority=Level.HIGH)

    @service("introspect")
    def introspect(payload):
        task = current_task()
        task.log.info("looking around", mood="calm")
        return [task.model, task.run_category, task.priority, task.payload, task.meta_data]
"""

UNDECORATED = """
    class Carrier:
        def __init__(self, api_key):
            self.api_key = api_key

        def execute(self, payload):
            return self.api_key

    def double(payload):
        return payload["n"] * 2
"""

PLUGIN = """
    from queued import service

    @service("plugin.ping")
    def ping(payload):
        return "pong"
"""


@pytest.fixture(scope="module")
def project(module_project):
    project = module_project
    project.add_services(DECORATED)
    project.write("shop/__init__.py", "")
    project.write("shop/plain.py", UNDECORATED)
    project.configure(
        processor={"workers": 1},
        services={
            "carrier": {"target": "shop.plain:Carrier", "args": {"api_key": "${KEY:-unset}"}},
            "double": {"target": "shop.plain:double"},
        },
    )
    project.write("site/plugin.py", PLUGIN)
    project.write("site/plugin-1.dist-info/METADATA", "Name: plugin\nVersion: 1\n")
    project.write(
        "site/plugin-1.dist-info/entry_points.txt", "[queued.services]\nplugin.ping = plugin:ping\n"
    )
    for name in ("queue", "signal", "json"):  # must not shadow the standard library
        project.write(f"{name}.py", "raise RuntimeError('shadowed')")
    project.env |= {"KEY": "k-123", "PYTHONPATH": str(project.path / "site")}
    project.start()
    return project


def result_of(project, model, payload=None, **options):
    return project.wait_for(project.queue.add(model, payload, **options), "Complete").result


def test_a_class_is_built_once_per_worker(project):
    assert [result_of(project, "counter") for _ in range(3)] == [1, 2, 3]


def test_a_constructor_that_raises_fails_only_its_own_tasks(project, queue):
    assert project.wait_for(queue.add("unbuildable"), "Error").error_type == "KeyError"
    assert result_of(project, "echo") == {}


def test_async_functions_share_one_event_loop_and_see_their_task(project, queue):
    for task_id in [queue.add("coroutine"), queue.add("coroutine")]:
        assert project.wait_for(task_id, "Complete").result == {"loops": 1, "id": task_id}


def test_execute_may_be_async(project):
    assert result_of(project, "async.class", {"n": 1}) == {"n": 1}


def test_a_model_is_any_text_and_false_is_a_result(project):
    assert result_of(project, "AppBundle\\Services\\Label") is False


def test_a_configured_class_gets_its_args(project):
    assert result_of(project, "carrier") == "k-123"


def test_a_configured_target_may_be_a_function(project):
    assert result_of(project, "double", {"n": 21}) == 42


def test_an_entry_point_registers_a_service(project):
    assert result_of(project, "plugin.ping") == "pong"


def test_current_task_has_the_columns_and_a_bound_log(project, queue):
    task_id = queue.add("introspect", {"a": 1}, run_category="c", priority=4, meta_data={"b": 2})

    assert project.wait_for(task_id, "Complete").result == [
        "introspect",
        "c",
        4,
        {"a": 1},
        {"b": 2},
    ]
    assert project.processes[0].wait_for_log("looking around", id=task_id)["mood"] == "calm"


def test_a_row_cannot_name_code_that_is_not_registered(project, queue):
    task_id = queue.add("shop.plain:double", {"n": 1})

    assert project.wait_for(task_id, "Error").error_type == "UnknownService"


def test_the_services_command_lists_every_source(project):
    listed = {entry["model"] for entry in json.loads(project.run("services", "--json").stdout)}

    assert {"counter", "coroutine", "carrier", "double", "plugin.ping"} <= listed


def test_plain_services_leave_the_worker_without_heavy_imports(project):
    heavy = {"sqlalchemy", "pydantic", "pydantic_core", "click", "psycopg", "alembic"}

    assert heavy & set(result_of(project, "modules")) == set()


def test_names_and_options_may_be_enums(project, queue):
    parent = project.wait_for(queue.add("enum.parent"), "Complete")

    [child] = queue.list(parent=parent.id)
    assert (child.model, child.run_category, child.priority) == ("echo", "echo", 1)
