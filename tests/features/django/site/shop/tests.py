"""A project's own tests, which Django's runner and pytest-django both run."""

import contextlib
import io
import json
from unittest import mock

from asgiref.sync import sync_to_async
from django.contrib.auth.models import Permission, User
from django.core.management import CommandError, call_command
from django.core.management.sql import emit_post_migrate_signal
from django.db import connection, transaction
from django.test import Client, SimpleTestCase, TestCase, TransactionTestCase

from queued import InvalidInput, Queue
from queued.django import async_queue, queue
from queued.store.tasks.editing import checksum
from queued.testing import drain
from queued.web import create_app
from shop.models import Order


def items():
    return sorted(Order.objects.values_list("item", flat=True))


@contextlib.contextmanager
def rolled_back():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


class QueueCases:
    def setUp(self):
        self.assertEqual((queue.count(), queue.paused()), (0, []))

    def test_drain_runs_a_tree_on_the_tests_rows(self):
        Order.objects.create(item="c")
        parent = queue.add("parent")
        counted = queue.add("count.async", delay="1h")
        drain(queue)
        self.assertEqual(items(), ["a", "b", "c"])
        self.assertEqual((queue.get(parent).status, queue.get(counted).result), ("Complete", 3))

    def test_every_change_rolls_back_with_the_transaction(self):
        kept = queue.add("count")
        with rolled_back():
            queue.add("count", unique_key="k")
            queue.add("count", connection=connection)
            queue.add_many([{"model": "count"}] * 2)
            queue.add_stream([{"model": "count"}])
            queue.cancel(kept)
            queue.pause("default")
            queue.signal("paid")
            queue.schedule("report", "0 3 * * *", "count")
            self.assertEqual((queue.count(), queue.count(status="Cancelled")), (6, 1))
        self.assertEqual([(task.id, task.status) for task in queue.list()], [(kept, "Pending")])
        self.assertEqual((queue.paused(), queue.schedules(), queue.signal("paid")), ([], [], True))

    def test_checkpoints_sleeps_and_signals(self):
        ids = queue.add("process"), queue.add("process.async")
        queue.signal("paid", "A1")
        drain(queue)
        self.assertEqual([queue.get(task).result for task in ids], ["A1", 4])

    def test_a_debounced_task_runs_its_last_payload(self):
        for item in "abc":
            queue.add("create", {"item": item}, unique_key="k", debounce="1h")
        drain(queue)
        self.assertEqual(items(), ["c"])

    def test_a_unique_key_is_free_once_its_task_has_run(self):
        first = queue.add("count", unique_key="k")
        self.assertEqual(queue.add("count", unique_key="k"), first)
        drain(queue)
        self.assertNotEqual(queue.add("count", unique_key="k"), first)
        self.assertEqual(queue.cleanup("0s"), 1)

    def test_bad_input_leaves_the_transaction_usable(self):
        with transaction.atomic():
            with self.assertRaisesRegex(InvalidInput, "Order"):
                queue.add_many([{"model": "count"}, {"model": "x", "payload": {"o": Order()}}])
            Order.objects.create(item="a")
        self.assertEqual((items(), queue.count()), (["a"], 0))

    def test_a_transactional_service_commits_the_orm_with_its_success(self):
        for ending in "raise", "swallow", "commit":
            queue.add("atomic", {"item": ending, "first": ending})
        queue.add("atomic.async", {"item": "async"})
        ran = drain(queue, skip_delays=False, raise_errors=False)
        self.assertEqual([(t.status, t.number_of_trials) for t in ran], [("Complete", 2)] * 4)
        self.assertEqual((len(items()), queue.count(model="count")), (7, 3))

    async def test_an_async_test_adds_and_drains(self):
        await Order.objects.acreate(item="a")
        task = await async_queue.add("count.async")
        await sync_to_async(drain)(queue)
        self.assertEqual(await async_queue.wait(task), 1)

    def test_the_command_sees_the_tests_tasks_and_starts_no_workers(self):
        task = queue.add("count")
        call_command("queue", "list", "--json", stdout=(output := io.StringIO()))
        self.assertEqual([each["id"] for each in json.loads(output.getvalue())], [task])
        with self.assertRaises(CommandError):
            call_command("queue", "processor", "--stop-when-empty", stderr=output)
        self.assertIn("queued.testing.drain", output.getvalue())

    def test_only_a_flush_empties_the_queue(self):
        queue.add("count")
        emit_post_migrate_signal(0, False, "default")
        self.assertEqual(queue.count(), 1)


class InATransaction(QueueCases, TestCase):
    def test_an_add_registers_no_callback(self):
        with self.captureOnCommitCallbacks() as callbacks:
            queue.add("count")
        self.assertEqual(callbacks, [])

    def test_the_queue_is_a_queue_that_can_be_patched(self):
        with mock.patch.object(queue, "add", return_value=7):
            self.assertEqual(queue.add("count"), 7)
        self.assertIsInstance(queue, Queue)
        self.assertEqual(queue.count(), 0)

    def test_the_app_needs_no_migration_and_dumps_nothing(self):
        call_command("makemigrations", "queued", check=True, dry_run=True, verbosity=0)
        call_command("dumpdata", "queued", all=True, stdout=(output := io.StringIO()))
        self.assertEqual(json.loads(output.getvalue()), [])


class WithCommits(QueueCases, TransactionTestCase):
    pass


class WithoutADatabase(SimpleTestCase):
    def test_the_queue_is_refused_as_the_orm_is(self):
        for use in lambda: queue.add("count"), lambda: drain(queue):
            with self.assertRaisesRegex((AssertionError, RuntimeError), "not allowed"):
                use()


class Dashboard(TestCase):
    def setUp(self):
        self.client = Client(enforce_csrf_checks=True)
        self.user = User.objects.create_user("staff", is_staff=True)
        self.task = queue.add("create", {"item": "kettle"})

    def test_it_needs_the_permission(self):
        for page in "", "metrics", f"tasks/{self.task}":
            response = self.client.get(f"/ops/queue/{page}")
            self.assertEqual(response.url, f"/sign-in/?next=/ops/queue/{page}")
        self.client.force_login(self.user)
        self.assertEqual(self.client.get("/ops/queue/").status_code, 403)
        self.user.user_permissions.add(Permission.objects.get(codename="view_dashboard"))
        self.assertContains(self.client.get("/ops/queue/"), "Read-only")
        self.assertEqual(self.client.get("/ops/queue/pause?category=a").status_code, 403)
        self.user.user_permissions.add(Permission.objects.get(codename="use_dashboard"))
        self.client.cookies["queued_csrf"] = "token"
        self.client.post("/ops/queue/pause?category=a", {"csrf_token": "token"})
        self.assertEqual(queue.audit()[0].by, self.user.username)
        self.assertContains(self.client.get(f"/ops/queue/tasks/{self.task}"), "kettle")
        self.assertContains(self.client.get("/ops/queue/"), 'href="/ops/queue/static/base.css"')

    def test_every_change_needs_the_token_and_the_same_origin(self):
        self.client.force_login(User.objects.create_superuser("root"))
        self.client.cookies["queued_csrf"] = "token"
        queue.cancel(self.task)
        form = {"payload": "{}", "checksum": checksum(queue.document(self.task, "payload"))}
        rules = [rule for rule in create_app(queue).url_map.iter_rules() if "POST" in rule.methods]
        pages = [rule.rule.replace("<int:task_id>", str(self.task)) for rule in rules]

        def post(page, token, origin):
            address, data = f"/ops/queue{page}?id={self.task}", form | {"csrf_token": token}
            return self.client.post(address, data, HTTP_ORIGIN=origin).status_code

        for page in pages:
            self.assertEqual(post(page, "", "http://testserver"), 403)
            self.assertEqual(post(page, "token", "http://testserver:8080"), 403)
        self.assertEqual(queue.get(self.task).status, "Cancelled")
        self.assertIn(edit := f"/tasks/{self.task}/edit", pages)
        self.assertEqual(post(edit, "token", "http://testserver"), 303)

    def test_it_answers_to_allowed_hosts_only(self):
        self.client.force_login(User.objects.create_superuser("root"))
        for host, status in ("shop.example.com", 200), ("other.example.com", 400):
            self.assertEqual(self.client.get("/ops/queue/", HTTP_HOST=host).status_code, status)
