"""What the database refuses for good fails only the task that caused it."""

import secrets
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from queued import DatabaseError, InvalidInput, Processor
from tests.support.mysql import is_mysql
from tests.support.triggers import MESSAGE, allow, refuse
from tests.support.waiting import wait_until

SERVICES = """
    from queued import current_task, service

    @service("act")
    def act(payload):
        task = current_task()
        for child in payload.get("children", ()):
            task.add_child(**child)
        if "meta" in payload:
            task.update_meta("note", payload["meta"], root=True)
        if "progress" in payload:
            task.progress(payload["progress"])
        return payload.get("result")
"""
BAD = "NEW.run_category = 'bad'"
BAD_RESULT = "NEW.result LIKE '%poison%'"
PAST = datetime(2020, 1, 1, tzinfo=UTC)


@pytest.fixture
def project(project, no_services_yet):
    project.add_services(SERVICES, module="acts")
    project.configure(defaults={"max_executions": 1})
    return project


def run_in_process(project):
    with project._forgetting_imports(), Processor(project.queue) as processor:
        while task := processor.get_task():
            processor.execute(task)


def assert_refused(task, trials):
    assert (task.status, task.error_type) == ("Error", "DatabaseError")
    assert MESSAGE in task.error
    assert (task.final, task.number_of_trials) == (True, trials)


def problems(queue):
    return [problem for each in queue.processors() for problem in each.problems]


# The trigger, the task that it refuses, and how many trials that task has used when it has failed.
CASES = {
    "result": (("UPDATE", BAD_RESULT), {"payload": {"result": "poison"}}, 1),
    "child": (
        ("INSERT", "NEW.model = 'poison'"),
        {"payload": {"children": [{"model": "poison"}]}},
        1,
    ),
    "meta_data": (("UPDATE", "NEW.meta_data LIKE '%poison%'"), {"payload": {"meta": "poison"}}, 1),
    "progress": (("UPDATE", "NEW.progress_done = 13"), {"payload": {"progress": 13}}, 1),
    "error": (
        ("UPDATE", "NEW.error LIKE '%poison%'"),
        {"model": "fail", "payload": {"message": "poison"}},
        1,
    ),
    "retry": (
        ("UPDATE", f"{BAD} AND NEW.run_at IS NOT NULL"),
        {"model": "fail", "max_executions": 3},
        1,
    ),
    "claim": (("UPDATE", f"{BAD} AND NEW.status = 'Processing'"), {}, 0),
    "promotion": (("UPDATE", f"{BAD} AND NEW.status = 'Pending'"), {"run_at": PAST}, 0),
    "deadline": (("UPDATE", "NEW.error_type = 'DeadlineExceeded'"), {"deadline": PAST}, 0),
}


@pytest.mark.parametrize("run", [run_in_process, lambda p: p.drain()], ids=["inline", "daemon"])
@pytest.mark.also_on_mysql
def test_each_kind_of_refusal_fails_only_its_task(project, queue, run):
    bad, good = {}, []
    for name, (_, task, _) in CASES.items():
        bad[name] = queue.add(**{"model": "act", "run_category": f"bad-{name}", **task})
        good += queue.add_many([{"model": "act", "run_category": f"bad-{name}"}] * 2)
    good += queue.add_many([{"model": "act", "run_at": PAST}] * 2)
    for name, ((event, condition), _, _) in CASES.items():
        refuse(project, event, condition.replace(BAD, f"NEW.id = {bad[name]}"), name=f"no_{name}")

    run(project)

    for name, (_, _, trials) in CASES.items():
        assert_refused(queue.get(bad[name]), trials)
    assert {(t.status, t.number_of_trials) for t in map(queue.get, good)} == {("Complete", 1)}


@pytest.mark.parametrize("action", [None, "rollback", "deferred"])
def test_the_others_in_a_commit_are_stored_once(project, queue, action):
    results = ["poison" if number in (90, 91, 170) else number for number in range(200)]
    ids = queue.add_many({"model": "act", "payload": {"result": each}} for each in results)
    refuse(project, "UPDATE", BAD_RESULT, action=action)

    processor = project.drain()

    for task, result in zip(map(queue.get, ids), results, strict=True):
        if result == "poison":
            assert_refused(task, 1)
        else:
            assert (task.status, task.result, task.number_of_trials) == ("Complete", result, 1)
    assert (len(processor.logs("task complete")), len(processor.logs("task failed"))) == (197, 3)
    assert processor.logs("database unavailable") == []


def test_a_refused_outcome_uses_one_trial(project, queue):
    task_id = queue.add("act", {"result": "poison"}, max_executions=2)
    refuse(project, "UPDATE", BAD_RESULT)

    run_in_process(project)

    assert queue.get(task_id).run_at is not None
    assert [MESSAGE in trial.error for trial in queue.history(task_id)] == [True]


def test_a_parent_whose_end_is_refused_fails_and_its_child_does_not(project, queue):
    parent = queue.add("act", {"children": [{"model": "act"}]})
    refuse(project, "UPDATE", f"NEW.id = {parent} AND NEW.status = 'Complete'")

    run_in_process(project)

    assert_refused(queue.get(parent), 1)
    assert [child.status for child in queue.list(parent=parent)] == ["Complete"]


def test_a_refused_update_of_the_root_fails_the_child_that_sent_it(project, queue):
    children = [{"model": "act", "payload": {"meta": note}} for note in ("poison", "fine")]
    parent = queue.add("act", {"children": children})
    refuse(project, "UPDATE", "NEW.meta_data LIKE '%poison%'")

    run_in_process(project)

    assert_refused(queue.get(parent + 1), 1)
    assert queue.get(parent + 2).status == queue.get(parent).status == "Complete"


def test_a_task_whose_on_failure_task_is_refused_keeps_both_errors(project):
    project.configure(defaults={"on_failure": "echo"})
    task_id = project.queue.add("fail")
    refuse(project, "INSERT", "NEW.run_category = 'on_failure'")

    run_in_process(project)

    assert_refused(project.queue.get(task_id), 1)
    assert "out of paper" in project.queue.get(task_id).error


def test_a_refused_event_fails_its_task(project):
    project.configure(rabbitmq={"url": "amqp://127.0.0.1:1/"})
    bad, good = (project.queue.add("act", run_category=name) for name in ("poison", "good"))
    refuse(project, "INSERT", "NEW.body LIKE '%poison%'", table="queue_outbox")

    run_in_process(project)

    assert_refused(project.queue.get(bad), 1)
    assert project.queue.get(good).status == "Complete"
    assert project.queue.status().unsent_messages == 1


@pytest.mark.without_mariadb
def test_a_claim_that_a_trigger_discards_fails_its_task(project, queue):
    bad, good = queue.add("act"), queue.add("act")
    refuse(project, "UPDATE", f"NEW.id = {bad} AND NEW.status = 'Processing'", action="discard")

    run_in_process(project)

    assert "discarded" in queue.get(bad).error
    assert queue.get(good).status == "Complete"


@pytest.mark.also_on_mysql
def test_a_unique_index_fails_the_second_of_two_outcomes(project, queue):
    ids = queue.add_many([{"model": "act", "payload": {"result": n}} for n in (1, 2, 2, 3)])
    column = "result(100)" if is_mysql(project.database_url) else "result"
    project.sql(f"CREATE UNIQUE INDEX one_each ON queue ({column})")

    project.drain()

    assert [queue.get(i).status for i in ids] == ["Complete", "Complete", "Error", "Complete"]


@pytest.mark.postgresql_only
def test_constraints_indexes_and_casts_are_refusals_too(project, queue):
    results = {"too long": secrets.token_hex(8000), "check": "no", "range": 2**40, "fine": 7}
    ids = {name: queue.add("act", {"result": value}) for name, value in results.items()}
    project.sql("CREATE INDEX by_result ON queue (result)")
    project.sql("""ALTER TABLE queue ADD CONSTRAINT polite CHECK (result <> '"no"')""")
    project.sql("CREATE INDEX by_number ON queue (CAST(result AS int)) WHERE result ~ '^[0-9]+$'")

    run_in_process(project)

    assert "index row" in queue.get(ids["too long"]).error
    assert "polite" in queue.get(ids["check"]).error
    assert "out of range" in queue.get(ids["range"]).error
    assert queue.get(ids["fine"]).status == "Complete"


@pytest.mark.postgresql_only
def test_a_payload_that_cannot_be_read_fails_its_task(project, queue):
    """The tables cannot be created in a SQL_ASCII database, but they can be restored into one."""
    bad, good = queue.add("act"), queue.add("act")
    [(has_icu,)] = project.sql("SELECT current_setting('server_version_num')::int >= 150000")
    provider = ", datlocprovider = 'c'" if has_icu else ""
    project.sql(
        f"UPDATE pg_database SET encoding = pg_char_to_encoding('SQL_ASCII'){provider}"
        " WHERE datname = current_database()"
    )
    queue.close()
    with queue._database.session() as session:
        session.script(
            f"UPDATE queue SET payload = convert_from('\\xe9', 'SQL_ASCII') WHERE id = {bad}"
        )

    run_in_process(project)

    (failed,) = queue.list(status="Error", brief=True)
    assert (failed.id, "invalid byte sequence" in failed.error) == (bad, True)
    assert queue.get(good).status == "Complete"


def test_a_task_that_cannot_be_parked_stops_nothing(project, queue):
    queue.pause("paused")
    waiting, other = queue.add("act", run_category="paused"), queue.add("act", run_category="z")
    refuse(project, "UPDATE", "NEW.parked")

    run_in_process(project)

    assert (queue.get(waiting).status, queue.get(other).status) == ("Pending", "Complete")


@pytest.mark.any_database
def test_a_time_that_is_before_1970_in_utc_is_refused_at_once(queue):
    with pytest.raises(InvalidInput, match="1970"):
        queue.add("act", run_at=datetime(1970, 1, 1, tzinfo=ZoneInfo("Europe/Paris")))


@pytest.mark.parametrize("phase", ["outcome", "claim", "promotion", "deadline"])
def test_a_task_that_cannot_even_fail_stalls_its_category_until_that_is_mended(
    project, queue, phase
):
    options = {"promotion": {"run_at": PAST}, "deadline": {"deadline": PAST}}.get(phase, {})
    bad = queue.add("act", run_category="bad", **options)
    only_ends = " AND OLD.status = 'Processing'" if phase == "outcome" else ""
    refuse(project, "UPDATE", f"NEW.id = {bad}{only_ends}")
    processor = project.start()

    (problem,) = wait_until(lambda: problems(queue), "the problem to be published")
    behind, other = queue.add("act", run_category="bad"), queue.add("act", delay="10ms")
    project.wait_for(other, "Complete")

    assert (problem.kind, problem.run_category, problem.task_id) == ("task", "bad", bad)
    assert MESSAGE in processor.wait_for_log("work stalled", id=bad)["reason"]
    assert MESSAGE in project.invoke("health", exit_code=1).stdout
    assert "Healthy" in project.invoke("health", "--category", "default").stdout
    assert MESSAGE in " ".join(queue.status().notes)
    for task_id, in_the_way in (bad, None), (behind, bad):
        waiting = project.report("show", task_id)["waiting_for"]
        assert (waiting["reason"], waiting["task_id"]) == ("stalled", in_the_way)
        assert MESSAGE in waiting["message"]

    allow(project)

    project.wait_for(behind, "Complete")
    task = queue.get(bad)
    expected = ("Error", "DeadlineExceeded") if phase == "deadline" else ("Complete", None)
    assert (task.status, task.error_type) == expected
    wait_until(lambda: not problems(queue), "the problem to go")
    assert processor.logs("work resumed", id=bad)


def test_execute_raises_if_not_even_the_failure_is_stored(project, queue):
    bad, _ = queue.add("act", run_category="bad"), queue.add("act", run_category="bad")
    other = queue.add("act", run_category="other")
    refuse(project, "UPDATE", f"NEW.id = {bad} AND OLD.status = 'Processing'")

    with project._forgetting_imports(), Processor(queue) as processor:
        with pytest.raises(DatabaseError, match=MESSAGE):
            processor.execute(processor.get_task())
        assert processor.execute(processor.get_task()).id == other
        assert processor.get_task() is None

    assert queue.processors() == []


def test_a_refused_tick_skips_only_its_schedule(project):
    every_second = {"cron": "* * * * * *", "model": "act"}
    project.configure(
        schedules={name: every_second | {"run_category": name} for name in ("bad", "good")}
    )
    queue = project.queue
    queue.list()
    refuse(project, "INSERT", BAD)
    project.start()

    (problem,) = wait_until(lambda: problems(queue), "the problem to be published")
    wait_until(lambda: len(queue.list(category="good", status="Complete")) > 1, "further ticks")
    assert (problem.kind, '"bad"' in problem.message) == ("schedule", True)

    allow(project)

    wait_until(lambda: queue.list(category="bad") and not problems(queue), "the schedule to fire")


def test_one_refused_row_does_not_stop_a_takeover(project, queue):
    stuck, failed, fine = (queue.add("block", run_category=c, max_executions=2) for c in "abc")
    first = project.start()
    for task_id in stuck, failed, fine:
        project.wait_for_start(task_id)
    first.popen.kill()
    first.wait()
    refuse(project, "UPDATE", f"NEW.id = {stuck}")
    refuse(project, "UPDATE", f"NEW.id = {failed} AND NEW.status = 'Pending'", name="other_rule")
    behind = queue.add("echo", run_category="a")
    project.open_gate()

    project.start()

    project.wait_for(fine, "Complete", number_of_trials=2)
    assert MESSAGE in queue.get(failed).error
    assert [p.task_id for p in wait_until(lambda: problems(queue))] == [stuck]
    assert queue.get(behind).status == "Pending"
    allow(project)
    project.wait_for(behind, "Complete")
    assert project.starts(category="a") == [stuck, stuck, behind]
    wait_until(lambda: not problems(queue), "the problem to go")


def finish_long_ago(project, queue, parents):
    """Add a finished task for each entry, which is the id of its parent or None."""
    queue.add_many([{"model": "act"}] * len(parents))
    old = "'2020-01-01 00:00:00.000'"
    project.sql(f"UPDATE queue SET status = 'Complete', created = {old}, finished = {old}")
    for parent in set(parents) - {None}:
        ids = ", ".join(str(n) for n, each in enumerate(parents, 1) if each == parent)
        project.sql(
            f"UPDATE queue SET parent_id = {parent}, root_id = {parent} WHERE id IN ({ids})"
        )


def refer_to(project, task_id, deferred=""):
    deferred = "" if is_mysql(project.database_url) else deferred
    project.sql(
        "CREATE TABLE invoices (task_id BIGINT,"
        f" FOREIGN KEY (task_id) REFERENCES queue (id) {deferred})"
    )
    project.sql(f"INSERT INTO invoices VALUES ({task_id})")


@pytest.mark.parametrize(
    ("children", "deferred"), [(2, ""), (2, "DEFERRABLE INITIALLY DEFERRED"), (1500, "")]
)
@pytest.mark.also_on_mysql
def test_cleanup_keeps_a_tree_that_a_foreign_key_needs(project, queue, caplog, children, deferred):
    finish_long_ago(project, queue, [None, None, None, 3, *[2] * children])
    refer_to(project, 2, deferred)

    assert queue.cleanup(timedelta(days=1)) == 3

    assert project.sql("SELECT count(*), min(id) FROM queue") == [(children + 1, 2)]
    assert "Kept 1 tree" in caplog.text


def test_refused_housekeeping_stops_neither_dispatch_nor_takeover(project):
    project.configure(processor={"keep_finished": "1h", "lease": "3s"})
    queue = project.queue
    finish_long_ago(project, queue, [None] * 3)
    refer_to(project, 2)
    refuse(project, "INSERT", "NEW.minute >= 0", table="queue_activity")
    task_id = queue.add("block", max_executions=0)
    first = project.start("--name", "first")
    project.wait_for_start(task_id)
    second = project.start("--name", "second")

    first.popen.kill()
    project.open_gate()

    project.wait_for(task_id, "Complete")
    assert second.wait_for_log("finished tasks kept")["id"] == 2
    assert MESSAGE in second.wait_for_log("metrics dropped")["reason"]
    assert project.sql("SELECT id FROM queue ORDER BY id") == [(2,), (task_id,)]


def test_a_long_history_keeps_its_first_and_latest_trials(project):
    project.configure(defaults={"backoff": 0})
    task_id = project.queue.add("fail", {"times": 105}, max_executions=0)

    run_in_process(project)

    trials = [each.trial for each in project.queue.history(task_id)]
    assert trials == [*range(1, 11), *range(16, 106)]
