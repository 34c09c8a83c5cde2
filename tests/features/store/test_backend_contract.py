"""Every backend gives the same answers, and so do the portable defaults that it overrides."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import Double, Text, bindparam, insert, select, text, update

from queued.errors import Conflict, DatabaseError
from queued.parsing.patterns import END
from queued.store import expressions, schema
from queued.store.backends import registry
from queued.store.backends.base import Backend, NamePage, TransactionOptions
from queued.store.backends.notifier import ListenUnsupported
from queued.store.backends.portable import Upsert
from queued.store.database import Database, DedicatedConnection
from queued.store.expressions import in_list, json_list
from queued.store.horizons import NO_HORIZONS
from queued.store.session import Session
from queued.store.statements import IDS, insert_task
from queued.store.tables import lanes, limits, q, queue, settings
from tests.conftest import DATABASES
from tests.support.waiting import wait_until

pytestmark = pytest.mark.also_on_mysql

PORTABLE = [
    "end_idle",
    "lock_name",
    "read_ready",
    "insert_row",
    "update_each",
    "post_update",
]
NAME, VALUE = bindparam("key", type_=Text), bindparam("new", type_=Text)
CREATE = Upsert(settings, {"name": NAME, "value": VALUE})
RAISE = Upsert(
    settings,
    CREATE.values,
    update(settings).where(settings.c.name == NAME, settings.c.value < VALUE).values(value=VALUE),
)
STORED = select(settings.c.value).where(settings.c.name == NAME)
HALF_A_SECOND = 0.5


@pytest.fixture
def store(database_url):
    with contextlib.closing(Database(database_url)) as database:
        schema.ensure_tables(database)
        yield database


@pytest.fixture(params=["own", "portable"])
def backend(request, store, database):
    """The backend as it is, and then with the defaults in place of its quicker forms."""
    if request.param == "portable":
        defaults = {name: getattr(Backend, name) for name in PORTABLE}
        if database == "postgresql":
            del defaults["insert_row"]  # The default needs lastrowid, which psycopg lacks.
        if database in ("mariadb", "mysql8"):
            del defaults["insert_row"]  # The default needs a trigger that discards duplicates.
            del defaults["read_ready"]  # The default would sort, and so lock, a whole category.
        store.backend.__class__ = type("Portable", (type(store.backend),), defaults)
    return store.backend


@pytest.fixture(params=["pooled", "dedicated"])
def transaction(request, store):
    """Opens a transaction as a client does, and then as a processor does."""
    with contextlib.closing(DedicatedConnection(store)) as connection:
        yield {
            "pooled": store.transaction,
            "dedicated": lambda: connection.transaction(TransactionOptions()),
        }[request.param]


def add(store, *tasks):
    tasks = [{"model": "echo", **task} for task in tasks]
    with store.transaction() as session:
        return store.backend.insert_tasks(session, tuple(sorted(set().union(*tasks))), tasks)


def read(store, statement, **parameters):
    with store.session() as session:
        return session.values(statement, **parameters)


def waits_for_the_commit(store, first, second):
    """Check that `second` blocks while the transaction of `first` is open. Returns its result."""

    def rival():
        with store.transaction() as session:
            return second(session)

    with ThreadPoolExecutor(1) as pool:
        with store.transaction() as session:
            first(session)
            result = pool.submit(rival)
            with pytest.raises(TimeoutError):
                result.result(0.1)
        return result.result(30)


def test_the_suite_runs_on_every_backend():
    assert set(map(registry.dialect_named, DATABASES)) == set(registry.BACKENDS)


def test_functions_mean_the_same(store):
    word = bindparam("word", "naïve", Text)
    instant = expressions.to_instant(bindparam("at", 1_800_000_000.125, Double))
    listed = expressions.elements("list").c.value
    with store.session() as session:
        assert session.value(select(expressions.to_epoch(instant))) == 1_800_000_000.125
        assert session.value(select(expressions.position(word, "ve"))) == 4
        assert session.value(select(expressions.position(word, "x"))) == 0
        assert session.value(select(expressions.byte_length("plain"))) == 5
        assert session.values(select(listed), list=json_list(["b", "'é"])) == ["b", "'é"]
        assert session.now() == pytest.approx(time.time(), abs=5)
        assert session.value(select(expressions.statement_time())) == pytest.approx(
            time.time(), abs=5
        )


def test_lists_match_exactly(store):
    ids = add(store, *({"run_category": name} for name in ["a", "A", "a ", "é", "e"]))
    by_name = select(q.id).where(in_list(q.run_category, "names", ["a", "é"])).order_by(q.id)
    equal = expressions.equals_in_order(q.id, ids[2]).as_comparison(1, 2)

    assert read(store, by_name) == [ids[0], ids[3]]
    assert read(store, select(q.id).where(IDS), ids=json_list([ids[1], 2**62])) == [ids[1]]
    assert read(store, select(q.id).where(IDS), ids=json_list([])) == []
    assert read(store, select(q.id).where(equal)) == [ids[2]]


def test_insert_row_returns_the_id_or_none_for_a_duplicate(backend, store, transaction):
    statement = insert_task(("model", "unique_key"))
    with transaction() as session:
        first, duplicate, second = (
            backend.insert_row(session, statement, None, model="echo", unique_key=key)
            for key in "aab"
        )

    assert duplicate is None
    assert read(store, select(q.id).order_by(q.unique_key)) == [first, second]


def test_insert_tasks_keeps_the_order_and_fills_in_defaults(backend, store):
    ids = add(store, {"priority": 3}, {"run_category": "b", "delay": 60.0}, {"run_at": 2e9})
    with store.session() as session:
        rows = session.rows(select(q.id, q.run_category, q.priority, q.run_at).order_by(q.id))

    assert rows == [
        (ids[0], "default", 3, None),
        (ids[1], "b", 0, pytest.approx(time.time() + 60, abs=5)),
        (ids[2], "default", 0, 2e9),
    ]


def test_read_ready_gives_the_first_tasks_of_each_category(backend, store, transaction):
    a, b = {"run_category": "a"}, {"run_category": "b", "payload": '{"n": "é"}'}
    ids = add(store, a | {"delay": 60.0}, a, a, a | {"priority": 1}, b, {"run_category": "c"})
    with transaction() as session:
        rows = backend.read_ready(session, ["b", "empty", "a"], 2)

    assert [row.id for row in rows] == [ids[4], ids[3], ids[1]]
    assert rows[0].payload == b["payload"]
    assert rows[0].due == pytest.approx(time.time(), abs=5)


@pytest.mark.servers_only
def test_lock_ready_skips_locked_tasks(backend, store):
    ids = add(store, {}, {})
    with store.transaction() as first, store.transaction() as second:
        found = [backend.lock_ready(each, "default", 1, []) for each in (first, second)]

    assert [rows[0].id for rows in found] == ids


def test_lock_ready_passes_the_trees_that_it_is_told_to(backend, store, transaction):
    theirs, ours = add(store, {"run_category": "z"}, {"run_category": "z"})
    ids = add(store, {"place": theirs}, {"place": theirs}, {"place": ours}, {}, {})
    with transaction() as session:
        rows = backend.lock_ready(session, "default", 2, [theirs])

    assert [row.id for row in rows] == ids[2:4]


@pytest.mark.parametrize("others", [0, 40])
def test_read_ready_merges_trees_with_other_tasks(backend, store, others):
    names = [f"c{n:02}" for n in range(others)]
    first, second, third = add(store, {}, {}, {})
    child, grandchild, late, elsewhere, urgent = add(
        store,
        {"place": first, "depth": 1},
        {"place": first, "depth": 2},
        {"place": second, "depth": 1, "priority": -1},
        {"depth": 5},
        {"place": third, "depth": 1, "priority": 1},
    )
    rest = add(store, {"run_category": "z"}, *({"run_category": n} for n in names for _ in "abc"))
    with store.transaction() as session:
        rows = backend.read_ready(session, ["default", "z", *names], 8)

    merged = [urgent, grandchild, child, first, second, third, elsewhere, late]
    assert [row.id for row in rows] == merged + rest


def test_ready_categories_lists_each_name_once_in_order(store):
    sizes = {f"c{n:03}": 70 if n % 50 == 0 else 1 for n in range(160)} | {"a ": 1, "a": 40, "é": 1}
    ids = add(store, *({"run_category": name} for name in sizes for _ in range(sizes[name])))
    add(store, {"run_category": "b"}, {"run_category": "a", "model": "first", "priority": 1})

    def listed(low, high, count, with_models=False):
        with store.session() as session:
            return store.backend.ready_categories(
                session, NamePage(low, high, count, ids[-1], with_models)
            )

    assert [name for name, _ in listed("", END, 1000)] == sorted(sizes)
    assert [name for name, _ in listed("a ", "c120", 100)] == sorted(sizes)[1:101]
    assert listed("a", "c000", 5, with_models=True) == [("a", "first"), ("a ", "echo")]


def test_ready_categories_gives_the_model_of_each_first_task(store):
    (earliest,) = add(store, {"run_category": "z"})
    firsts = [
        {"priority": 1},
        {"priority": 2**31 - 1},
        {"place": earliest, "depth": 2},
        {"place": earliest, "depth": 1, "priority": 1},
    ]
    others = [{}, {"priority": -1}, {"place": earliest, "depth": 1}]
    tasks = []
    for number in range(24):
        rest = others * (30 if number % 5 == 0 else 1)
        first = firsts[number % len(firsts)] | {"model": f"first é{number}"}
        usual = {"run_category": f"c{number:02}", "model": "echo", "priority": 0, "depth": 0}
        tasks += [usual | task for task in [*rest, first, *others]]
    ids = add(store, *tasks)

    with store.session() as session:
        listed = store.backend.ready_categories(session, NamePage("", "z", 100, ids[-1], True))

    assert listed == [(f"c{number:02}", f"first é{number}") for number in range(24)]


def test_read_ready_soon_sees_the_next_statement(store, transaction):
    first, second = add(store, {"run_category": "a"}, {"run_category": "a"})
    finish = update(queue).where(IDS).values(status=expressions.sql_literal("Complete"))

    with transaction() as session:
        rows = store.backend.read_ready_soon(session, ["a"], 5, NO_HORIZONS)
        session.run(finish, ids=json_list([first]))

        assert [row.id for row in rows()] == [second]


def test_post_update_commits_only_if_it_changes_every_row(backend, store, transaction):
    [task_id] = add(store, {})
    raise_priority = update(queue).where(IDS).values(priority=q.priority + 1)

    with pytest.raises(Conflict), transaction() as session:
        backend.post_update(session, raise_priority, 2, ids=json_list([task_id, task_id + 1]))
    with transaction() as session:
        backend.post_update(session, raise_priority, 1, ids=json_list([task_id]))
        assert session.writes

    assert read(store, select(q.priority)) == [1]


def test_update_selected_changes_the_tasks_that_a_query_chooses(store, transaction):
    ids = add(store, {"priority": 4}, {}, {"priority": 4})
    chosen = select(q.id).where(IDS, q.priority == 4).with_for_update()
    change = update(queue).values(error=bindparam("note"))
    with transaction() as session:
        given = {"ids": json_list(ids[:2]), "note": "seen"}
        assert store.backend.update_selected(session, change, chosen, **given) == 1

    assert read(store, select(q.error).order_by(q.id)) == ["seen", None, None]


def test_upsert_inserts_or_updates_or_leaves_alone(store, transaction):
    steps = [(CREATE, "2"), (CREATE, "9"), (RAISE, "1"), (RAISE, "3")]
    with transaction() as session:
        wrote = [store.backend.upsert(session, how, key="k", new=new) for how, new in steps]
        assert store.backend.upsert(session, RAISE, key="other", new="0")

    assert wrote == [True, False, False, True]
    assert read(store, STORED, key="k") == ["3"]
    assert read(store, STORED, key="other") == ["0"]


def test_upsert_rows_inserts_and_overwrites_or_leaves_alone(backend, store, transaction):
    columns = limits.c.name, limits.c.starts, limits.c.idle_at
    odd = "é\x1f'%s\\"
    for overwrite, rows in [
        (True, [("a", "[1]", 1.5), (odd, "[2]", 2.5)]),
        (False, [("a", "[]", 0.0), ("c", "[]", 0.0)]),
        (True, [(odd, "[3]", 1798365432.123456)]),
    ]:
        with transaction() as session:
            backend.upsert_rows(session, columns, rows, overwrite=overwrite)

    with store.session() as session:
        stored = sorted(map(tuple, session.rows(select(*columns))))
    assert stored == [
        ("a", "[1]", 1.5),
        ("c", "[]", 0),
        (odd, "[3]", pytest.approx(1798365432.123456, abs=1e-4)),
    ]


def test_upsert_rows_locks_the_rows_that_it_leaves_alone(backend, store):
    def lock(session):
        backend.upsert_rows(session, tuple(settings.c), [("k", "")], overwrite=False)
        return session.now()

    with store.transaction() as session:
        lock(session)

    assert waits_for_the_commit(store, lock, lock)


def test_upsert_updates_a_row_that_a_rival_has_just_inserted(store):
    def raise_to(value):
        return lambda session: store.backend.upsert(session, RAISE, key="k", new=value)

    assert waits_for_the_commit(store, raise_to("1"), raise_to("2"))
    assert read(store, STORED, key="k") == ["2"]


@pytest.mark.parametrize(
    ("column", "values"), [(q.result, ['"é\\""', None]), (q.priority, [7, -1])], ids=["text", "int"]
)
def test_update_each_sets_a_value_per_task(backend, store, transaction, column, values):
    ids = add(store, {}, {}, {"model": "other"}, {})
    statement = update(queue).where(q.model == bindparam("wanted")).values(error=bindparam("note"))
    given = dict(zip(ids, [*values, values[0]], strict=False))
    with transaction() as session:
        backend.update_each(session, statement, column, given, wanted="echo", note="seen")
        assert session.writes

    assert read(store, select(column).order_by(q.id))[:2] == values
    assert read(store, select(q.error).order_by(q.id)) == ["seen", "seen", None, None]


def test_update_own_row_gives_the_row_that_matched_before(backend, store, transaction):
    ids = add(store, {"priority": 4}, {"model": "other"})
    statement = update(queue).where(q.model == bindparam("old")).values(model="renamed")
    with transaction() as session:
        row = backend.update_own_row(session, statement, (q.id, q.priority), old="echo")
        again = backend.update_own_row(session, statement, (q.id, q.priority), old="echo")

    assert (row, again) == ((ids[0], 4), None)
    assert read(store, select(q.model).order_by(q.id)) == ["renamed", "other"]


def test_update_own_row_finds_its_row_again_after_a_rollback(backend, store, transaction):
    task_id, _ = add(store, {}, {})
    statement = update(queue).where(q.id == bindparam("task")).values(priority=q.priority + 1)
    with transaction() as session:
        backend.update_own_row(session, statement, (q.id,), task=task_id)
        session.script("ROLLBACK")
        backend.begin(session, TransactionOptions())
        for _ in range(2):
            assert backend.update_own_row(session, statement, (q.id,), task=task_id) == (task_id,)

    assert read(store, select(q.priority).order_by(q.id)) == [2, 0]


def test_take_lanes_takes_only_free_ones_and_is_bookkeeping(backend, store, transaction):
    with transaction() as session:
        assert backend.take_lanes(session, ["a", "b"], 0, 1) == ["a", "b"]
        assert backend.take_lanes(session, ["a", "c"], 0, 2) == ["c"]
        assert backend.take_lanes(session, ["a"], 1, 2) == ["a"]
        assert session.writes == 0

    holders = select(lanes.c.holder).order_by(lanes.c.run_category, lanes.c.seat)
    assert read(store, holders) == [1, 2, 1, 2]


def test_two_transactions_never_take_one_lane(backend, store):
    def take_as(holder):
        return lambda session: backend.take_lanes(session, ["a"], 0, holder)

    assert waits_for_the_commit(store, take_as(1), take_as(2)) == []


def test_a_name_is_locked_until_the_commit(backend, store):
    def lock(session):
        backend.lock_name(session, "a name")
        return True

    for _ in "first use", "later use":
        assert waits_for_the_commit(store, lock, lock)


def test_the_schema_is_locked_until_the_commit(store):
    assert waits_for_the_commit(store, store.backend.lock_schema, store.backend.lock_schema) is None


def test_waiting_too_long_for_a_lock_is_a_conflict(store):
    add(store, {})
    change = update(queue).values(priority=1)
    with store.transaction() as session, contextlib.closing(DedicatedConnection(store)) as rival:
        session.run(change)
        with pytest.raises(Conflict), rival.transaction(TransactionOptions(0.05)) as other:
            other.run(change)


def test_other_errors_are_no_conflict(store):
    with pytest.raises(DatabaseError, match="missing") as caught, store.session() as session:
        session.run(text("SELECT 1 FROM missing"))

    assert not isinstance(caught.value, Conflict)


@pytest.mark.parametrize("durable", [True, False])
def test_a_transaction_shows_its_writes_at_the_commit(store, durable):
    with contextlib.closing(DedicatedConnection(store)) as connection:
        with connection.transaction(TransactionOptions(durable=durable)) as session:
            session.run(insert(settings).values(name="k", value="1"))
            assert read(store, STORED, key="k") == []
        assert read(store, STORED, key="k") == ["1"]


def test_end_idle_ends_the_transaction(backend, store):
    with contextlib.closing(store.open_connection()) as connection:
        backend.prepare(connection)
        session = store.session_on(connection)
        backend.begin(session, TransactionOptions())
        assert backend.transaction_state(connection) == "open"
        backend.end_sharing(session)
        backend.end_idle(session)
        assert backend.transaction_state(connection) == "idle"
        assert not backend.is_stale(connection)


def test_joining_begins_a_transaction_only_where_there_is_none(store):
    backend = store.backend
    with contextlib.closing(backend.connect()) as connection:
        backend.prepare(connection)
        session = backend.caller_session(
            Session.on_cursor(backend, store.compiler, backend.caller_cursor(connection)),
            store.session,
        )
        cursor = backend.caller_cursor(connection)
        cursor.execute("SELECT 1, 2")

        assert list(cursor.fetchall()) == [(1, 2)]
        assert backend.other_database(session) is None
        assert backend.join_transaction(session, connection) == (True, True)
        assert backend.join_transaction(session, connection) == (False, False)


@pytest.mark.servers_only
@pytest.mark.parametrize("limit", ["max_idle", "timeout", "token"])
def test_a_server_ends_a_transaction_whose_owner_is_silent(store, limit):
    backend = store.backend
    options = {limit: "gone" if limit == "token" else HALF_A_SECOND}
    with contextlib.closing(backend.connect()) as connection, store.session() as successor:
        backend.prepare(connection)
        backend.begin(store.session_on(connection), TransactionOptions(**options))
        backend.end_transactions(successor, ["gone"])

        wait_until(lambda: backend.is_stale(connection))


@pytest.mark.servers_only
def test_abort_fails_a_statement_that_waits(store, database):
    sleep = "pg_sleep" if database == "postgresql" else "sleep"
    with contextlib.closing(store.backend.connect()) as connection:
        threading.Timer(0.05, store.backend.abort, [connection]).start()
        with pytest.raises(store.backend.driver_error):
            connection.execute(f"SELECT {sleep}(10)")


def test_the_database_describes_itself(store, database):
    backend = store.backend
    with store.transaction() as writer, store.session() as session:
        writer.run(insert(settings).values(name="k", value="1"))

        assert backend.has_table(session, "queue")
        assert not backend.has_table(session, "missing")
        assert backend.version(session).lower().startswith(database.removesuffix("8"))
        assert not backend.old_transactions(session, 3600)
        # On MySQL, only a user with the PROCESS privilege sees them.
        assert bool(backend.old_transactions(session, 0)) == (database == "postgresql")
        assert bool(backend.file_identity()) == backend.capabilities.is_file
        assert not backend.repair_categories(session, ["plain", "é"])


@pytest.mark.sqlite_only
def test_a_category_that_is_not_utf8_is_repaired(store):
    with store.transaction() as session:
        session.script(
            "INSERT INTO queue (model, run_category) VALUES ('m', CAST(x'61ff' AS TEXT))"
        )
        assert store.backend.repair_categories(session, session.values(select(q.run_category)))

    assert read(store, select(q.run_category)) == ["a\ufffd"]


def test_a_listener_hears_a_commit_that_notifies(store):
    stop, heard = threading.Event(), []

    class Enough(Exception):
        pass

    def wake(sender):
        heard.append(sender)
        if len(heard) == 2:
            raise Enough

    listening = ThreadPoolExecutor(1).submit(store.notifier.listen, wake, stop, None)
    try:
        wait_until(lambda: heard)  # It wakes once at the start, for what it has missed.
        with store.transaction() as session:
            session.run(insert(settings).values(name="k", value="1"))
            store.notify(session)
        assert isinstance(listening.exception(5), Enough)
    finally:
        stop.set()


def test_a_database_without_notifications_says_so(store):
    notifier = Backend.notifier(store.backend, notify=True)

    assert not notifier.can_listen
    with pytest.raises(ListenUnsupported):
        notifier.listen(print, threading.Event(), None)
