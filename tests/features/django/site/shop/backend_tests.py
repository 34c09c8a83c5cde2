"""A project's own tests of `django.tasks`."""

from datetime import datetime, timedelta

from asgiref.sync import sync_to_async
from django.tasks import TaskResultStatus, default_task_backend, signals
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
from django.test import TestCase, override_settings
from django.utils import timezone

from queued import Processor
from queued.django import Backend, queue
from queued.testing import drain, run
from shop import tasks
from shop.tests import rolled_back


class BackendTests(TestCase):
    def test_a_result_goes_from_ready_to_successful(self):
        result = tasks.add.enqueue(1, b=2)
        self.assertEqual(tasks.add.get_result(result.id), result)
        self.assertEqual((result.status, result.attempts), (TaskResultStatus.READY, 0))
        with Processor(queue, name="one") as processor:
            task = processor.get_task()
            self.assertEqual(task.model, "shop.tasks.add")
            self.assertEqual(tasks.add.get_result(result.id).status, TaskResultStatus.RUNNING)
            processor.execute(task)
        result.refresh()
        self.assertEqual((result.return_value, result.worker_ids, result.errors), (3, ["one"], []))
        self.assertTrue(result.enqueued_at <= result.started_at <= result.finished_at)

    def test_a_task_runs_without_a_queue(self):
        self.assertEqual(run(tasks.add, {"a": 1, "b": 2}).result, 3)

    def test_a_failure_has_an_error_for_each_attempt(self):
        result = tasks.succeed_on.enqueue(11)
        drain(queue, raise_errors=False)
        result.refresh()
        self.assertEqual((result.status, result.attempts), (TaskResultStatus.FAILED, 10))
        self.assertEqual([e.exception_class for e in result.errors], [tasks.OutOfStock] * 10)
        self.assertIn("OutOfStock: attempt 3", result.errors[2].traceback)

    def test_the_context_counts_attempts(self):
        results = [tasks.succeed_on.enqueue(3), tasks.succeed_async_on.enqueue(3)]
        drain(queue, raise_errors=False)
        for result in results:
            result.refresh()
            self.assertEqual((result.return_value, result.attempts), ([result.id, 2], 3))

    @override_settings(QUEUED={"defaults": {"backoff": "1h"}})
    def test_a_task_that_will_be_retried_is_ready_and_a_cancelled_one_has_failed(self):
        result = tasks.succeed_on.enqueue(2)
        drain(queue, skip_delays=False, raise_errors=False)
        result.refresh()
        self.assertEqual((result.status, result.finished_at), (TaskResultStatus.READY, None))
        queue.cancel(int(result.id))
        result.refresh()
        self.assertEqual((result.status, len(result.errors)), (TaskResultStatus.FAILED, 2))
        self.assertTrue(issubclass(result.errors[1].exception_class, Exception))

    def test_signals_are_sent_for_each_attempt(self):
        seen = []

        def note(signal, sender, task_result, **_):
            seen.append((signal, sender, task_result.status, task_result.attempts))

        for signal in signals.task_enqueued, signals.task_started, signals.task_finished:
            signal.connect(note)
            self.addCleanup(signal.disconnect, note)
        for task in tasks.succeed_on, tasks.succeed_async_on:
            seen.clear()
            task.enqueue(2)
            drain(queue, raise_errors=False)
            expected = [
                (signals.task_enqueued, Backend, "READY", 0),
                (signals.task_started, Backend, "RUNNING", 1),
                (signals.task_finished, Backend, "FAILED", 1),
                (signals.task_started, Backend, "RUNNING", 2),
                (signals.task_finished, Backend, "SUCCESSFUL", 2),
            ]
            self.assertEqual(seen, expected)

    def test_priority_run_after_and_queue_name(self):
        later = timezone.now() + timedelta(hours=1)
        delayed = tasks.add.using(run_after=later, queue_name="customer:7", priority=9).enqueue(0)
        low, high = tasks.add.using(priority=-100).enqueue(1), tasks.add.enqueue(2)
        ran = drain(queue, skip_delays=False)
        self.assertEqual([str(task.id) for task in ran], [high.id, low.id])
        self.assertEqual(tasks.add.get_result(delayed.id).task, delayed.task)
        self.assertEqual(queue.get(int(delayed.id)).run_category, "customer:7")

    @override_settings(USE_TZ=False, TIME_ZONE="Asia/Tokyo")
    def test_naive_times_are_in_the_projects_zone(self):
        result = tasks.add.using(run_after=datetime(2100, 1, 1, 9)).enqueue(0)
        self.assertEqual(queue.get(int(result.id)).run_at.isoformat(), "2100-01-01T00:00:00+00:00")
        self.assertEqual(tasks.add.get_result(result.id), result)

    async def test_an_async_task_is_enqueued_and_read_from_async_code(self):
        result = await tasks.create.aenqueue("kettle")
        await sync_to_async(drain)(queue)
        self.assertEqual((await tasks.create.aget_result(result.id)).return_value, "kettle")

    def test_a_rollback_undoes_an_enqueue(self):
        with rolled_back():
            result = tasks.add.enqueue(1)
        self.assertRaises(TaskResultDoesNotExist, result.refresh)

    def test_an_id_that_is_not_a_tasks_is_refused(self):
        for wrong in "", "abc", "-1", "9" * 30, None, str(queue.add("count")):
            self.assertRaises(TaskResultDoesNotExist, default_task_backend.get_result, wrong)
        self.assertRaises(TaskResultMismatch, tasks.create.get_result, tasks.add.enqueue(1).id)

    def test_arguments_need_a_json_form_but_a_result_never_fails_its_task(self):
        self.assertRaises(TypeError, tasks.add.enqueue, timezone.now())
        self.assertRaises(InvalidTask, tasks.add.using, queue_name="x" * 256)
        result = tasks.return_a_set.enqueue()
        drain(queue)
        result.refresh()
        self.assertEqual((result.return_value, result.attempts), ([1], 1))

    def test_arguments_and_results_are_stored_as_on_other_backends(self):
        result = tasks.add.enqueue(({7: b"a"},), b=[None])
        drain(queue)
        result.refresh()
        self.assertEqual(result.return_value, [{"7": "a"}, None])

    def test_a_task_can_be_added_as_any_service_is(self):
        right = queue.add("shop.tasks.add", {"args": [4]}, priority=500)
        by_keyword = queue.add(tasks.add, {"a": 4, "b": 1})
        wrong = queue.add("shop.tasks.add", {"c": 4})
        drain(queue, raise_errors=False)
        self.assertEqual(tasks.add.get_result(str(right)).return_value, 4)
        self.assertEqual(tasks.add.get_result(str(by_keyword)).return_value, 5)
        self.assertIn("argument: 'a'", tasks.add.get_result(str(wrong)).errors[0].traceback)

    def test_using_takes_the_options_of_add(self):
        debounced = tasks.add.using(unique_key="sum", debounce="30s").using(queue_name="sum:1")
        first, second = debounced.enqueue(1), debounced.enqueue(2)
        [ran] = drain(queue)
        self.assertEqual((first.id, ran.run_category, ran.result), (second.id, "sum:1", 2))
        self.assertRaisesMessage(InvalidTask, "unique_key", tasks.add.using, unique_kye="a")

    def test_a_task_can_be_called_undone_and_scheduled(self):
        tasks.saga.enqueue()
        queue.schedule("sum", "0 3 * * *", tasks.add, {"a": 7})
        queue.run_schedule("sum")
        drain(queue, raise_errors=False)
        self.assertCountEqual([t.result for t in queue.list(model="shop.tasks.add")], [7, 3, -3])

    @override_settings(TASKS={"default": {"BACKEND": "queued.django.Backend", "QUEUES": ["a"]}})
    def test_queues_limits_the_names_if_it_is_given(self):
        self.assertRaises(InvalidTask, tasks.add.using, queue_name="b")
