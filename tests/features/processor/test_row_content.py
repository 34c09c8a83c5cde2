"""Whatever another program writes in a row, the daemon goes on."""

import pytest

pytestmark = pytest.mark.every_database


STRINGS = {
    "nul": "a\x00b",
    "lone surrogate": "a\ud800b",
    "unicode": "é 漢字 🙂 \u2028 \uffff",
    "quotes": "'; \" \\ \\u0000 %s %(x)s :name {0} $1 ?",
    "control": "\x1b[31m\r\n\t\x7f",
    "long": "x" * 300_000,
}


@pytest.fixture(scope="module")
def project(module_project):
    module_project.configure(processor={"workers": 1})
    module_project.start()
    return module_project


def insert(project, **columns):
    columns = {"model": "echo", **columns}
    names, values = ", ".join(columns), ", ".join(f":{name}" for name in columns)
    project.sql(f"INSERT INTO queue ({names}) VALUES ({values})", **columns)
    [(task_id,)] = project.sql("SELECT max(id) FROM queue")
    return task_id


def wait_for_row(project, task_id):
    """Read in SQL, once a later task shows that the daemon has got past the row."""
    project.wait_for(insert(project), "Complete")
    [row] = project.sql(
        "SELECT status, error_type, number_of_trials, run_at FROM queue WHERE id = :id", id=task_id
    )
    return row


def test_a_plain_insert_runs(project):
    task_id = insert(project, run_category="from-php", payload='{"order": 7}')

    assert project.wait_for(task_id, "Complete").result == {"order": 7}


@pytest.mark.parametrize("empty", [None, "[]"])
def test_null_and_an_empty_array_read_as_an_empty_object(project, empty):
    task = project.wait_for(insert(project, payload=empty, meta_data=empty), "Complete")

    assert task.result == task.payload == task.meta_data == {}


@pytest.mark.parametrize(
    "payload",
    ["{broken", "[1]", '"text"', "7", '{"a":' * 20_000 + "1" + "}" * 20_000],
    ids=["broken", "array", "string", "number", "too deep"],
)
def test_a_payload_that_is_not_a_json_object_is_a_final_error(project, queue, payload):
    task_id = insert(project, payload=payload)

    assert wait_for_row(project, task_id) == ("Error", "InvalidPayload", 1, None)
    assert queue.get(task_id).error
    assert project.starts(id=task_id) == []


@pytest.mark.parametrize(
    "columns",
    [
        {"meta_data": "{broken"},
        {"payload": '{"n": ' + "9" * 5000 + "}"},
        {"payload": '{"n": 1e999}'},
        {"model": "AppBundle\\Services\\Label %s \x1b[2J"},
        {"priority": 2**31 - 1, "max_executions": 2**31 - 1, "timeout": 2**31 - 1},
        {"deadline": "9998-12-31 23:59:59"},
        {"run_at": "1970-01-01 00:00:00"},
    ],
    ids=["meta_data", "long number", "overflow", "model", "maxima", "far deadline", "old run_at"],
)
def test_an_odd_row_gets_its_trial_and_stops_nothing(project, columns):
    task_id = insert(project, **columns)
    project.processes[0].wait_for_log(id=task_id, trial=1)

    status, error_type, trials, _ = wait_for_row(project, task_id)
    assert (status in ("Complete", "Error"), trials) == (True, 1)
    assert error_type != "WorkerDied"


def test_any_name_is_a_category(project, queue):
    names = ["a", "A", "a ", "a*", "a%", "a_", "a'b", "é", "\U0010ffff", "z" * 255]
    ids = [insert(project, run_category=name) for name in names]

    assert [project.wait_for(task_id, "Complete").run_category for task_id in ids] == names


@pytest.mark.parametrize("text", STRINGS.values(), ids=STRINGS)
def test_any_string_survives_in_a_payload_and_a_result(project, queue, text):
    payload = {"value": text, text: 2**70}
    task = project.wait_for(queue.add("echo", payload, meta_data=payload), "Complete")

    assert task.payload == task.meta_data == task.result == payload


@pytest.mark.parametrize("name", STRINGS)
def test_any_string_can_be_an_error(project, queue, name):
    message = f"before {STRINGS[name]} after"
    task = project.wait_for(queue.add("fail", {"message": message}), "Error")

    assert task.error_type == "ValueError"
    assert queue.history(task.id)[0].error == task.error
    if name in ("nul", "lone surrogate", "long"):  # escaped or cut, to be storable
        assert "before " in task.error
    else:
        assert message in task.error
