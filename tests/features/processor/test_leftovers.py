"""What a task leaves in its worker reaches neither the daemon nor the next task."""

import os
import shutil
import subprocess

import psutil
import pytest

from tests.support.processes import is_alive
from tests.support.project import QUEUE
from tests.support.waiting import wait_until

pytestmark = pytest.mark.any_database
linux_only = pytest.mark.skipif(not psutil.LINUX, reason="only Linux can do this")

SERVICES = """
    import _thread, asyncio, faulthandler, locale, multiprocessing, os, resource, signal, socket
    import logging, random, subprocess, sys, threading, time
    from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
    from multiprocessing.pool import ThreadPool

    from probes import note
    from queued import QueuedError, current_task, service

    FORK = multiprocessing.get_context("fork")
    USES = {
        "update_meta": lambda task: task.update_meta("key", "x" * 150_000),
        "progress": lambda task: task.progress(1, 2),
        "add_child": lambda task: task.add_child("echo"),
        "publish": lambda task: task.publish("key", {}),
        "child_counts": lambda task: task.child_counts,
        "children": lambda task: list(task.children()),
        "created": lambda task: task.created,
    }
    kept = {}
    pool = ThreadPoolExecutor(1)

    def attempt(function, *args):
        try:
            return function(*args)
        except QueuedError as error:
            return str(error)

    def own_id(_=None):
        return attempt(lambda: current_task().id)

    def use(name):
        return attempt(USES[name], current_task())

    @service("do")
    def do(payload):
        note("start")
        exec(payload.get("run", ""), globals())
        return eval(payload.get("give", "None"))

    @service("fork")
    def fork(payload):
        with FORK.Pool(3) as children:
            return [children.map(use, USES), children.apply(own_id)]

    def linger(task):
        kept["go"].wait()
        kept["seen"] = [own_id(), *(attempt(each, task) for each in USES.values())]
        kept["done"].set()

    def leave(start):
        kept.update(go=threading.Event(), done=threading.Event())
        task = current_task()
        start(lambda: linger(task))

    def collect():
        kept["go"].set()
        kept["done"].wait()
        return kept["seen"]

    def in_thread(function):
        threading.Thread(target=function).start()

    def in_pool():
        with_callback = []
        called = threading.Event()
        held = threading.Event()
        future = pool.submit(lambda: held.wait() and own_id())
        future.add_done_callback(lambda _: (with_callback.append(own_id()), called.set()))
        held.set()
        called.wait()
        return [future.result(), *with_callback]

    @service("built")
    class Built:
        def __init__(self):
            self.pool = ThreadPool(1)
            os.environ["BY_CONSTRUCTOR"] = "kept"
            signal.signal(signal.SIGUSR2, lambda *_: None)

        def execute(self, payload):
            import late

            signal.raise_signal(signal.SIGUSR2)
            return [self.pool.apply(own_id), os.environ["BY_CONSTRUCTOR"], os.environ["BY_IMPORT"]]

    @service("leave.async")
    async def leave_async(payload):
        async def later():
            await kept["event"].wait()
            kept["seen"] = own_id()
            eval(payload["then"])

        kept.update(event=asyncio.Event(), task=asyncio.create_task(later()))

    @service("resume.async")
    async def resume_async(payload):
        kept["event"].set()
        await asyncio.wait([kept["task"]])
        await asyncio.sleep(0.01)
        return [kept["seen"], await asyncio.get_running_loop().run_in_executor(None, own_id)]

    def state():
        umask = os.umask(0)
        os.umask(umask)
        return repr([
            os.getcwd(), umask, sorted(os.environ.items()), time.tzname,
            sorted(subprocess.check_output("env").splitlines()),
            [signal.getsignal(number) for number in signal.valid_signals()],
            signal.pthread_sigmask(signal.SIG_BLOCK, ()), signal.sigpending(),
            [signal.getitimer(which) for which in range(3)],
            [(os.fstat(fd).st_ino, os.get_blocking(fd)) for fd in range(3)],
            [(each.fileno(), each.encoding) for each in (sys.stdin, sys.stdout, sys.stderr)],
            resource.getrlimit(resource.RLIMIT_NOFILE), os.getpriority(os.PRIO_PROCESS, 0),
            socket.getdefaulttimeout(), sys.getrecursionlimit(), locale.setlocale(locale.LC_ALL),
            logging.root.manager.disable, random.getstate() == random.Random(1).getstate(),
        ])

    def detach():
        # It leaves its session, loses its parent, and has no environment.
        script = "sleep 600 >/dev/null & echo $!"
        pid = subprocess.check_output(script, shell=True, start_new_session=True, env={})
        note("helper", helper=int(pid))
"""


@pytest.fixture(scope="module")
def shared(module_project):
    module_project.add_services(SERVICES)
    module_project.write("late.py", "import os\nos.environ['BY_IMPORT'] = 'kept'")
    module_project.configure(processor={"workers": 1}, defaults={"max_executions": 1})
    module_project.start()
    return module_project


def run(project, *payloads, model="do"):
    """The tasks, once all have succeeded. They are added together, so they may share a batch."""
    ids = project.queue.add_many({"model": model, "payload": each} for each in payloads)
    wait_until(lambda: project.queue.get(ids[-1]).finished, "the last task to end")
    tasks = [project.queue.get(task_id) for task_id in ids]
    assert [(task.status, task.error) for task in tasks] == [("Complete", None)] * len(ids)
    return tasks


def test_a_forked_child_can_read_its_task_and_is_told_that_it_cannot_act(shared):
    [task] = run(shared, {}, model="fork")

    errors, seen_id = task.result
    assert ["cannot be used in a forked process" in error for error in errors] == [True] * 7
    assert (seen_id, task.meta_data) == (task.id, {})


def test_a_forked_child_that_outlives_its_task_is_told_so(shared):
    ask = {"give": "children.submit(own_id).result()"}
    first, second, _ = run(
        shared,
        {"run": "children = ProcessPoolExecutor(1, FORK)", **ask},
        ask,
        {"run": "children.shutdown()"},
    )

    assert first.result == first.id
    assert f"task {first.id}, which started" in second.result


def test_a_forked_child_that_leaves_the_service_exits_with_its_own_code(shared):
    script = "child = os.fork() or sys.exit(3)"

    [task] = run(shared, {"run": script, "give": "os.waitstatus_to_exitcode(os.wait()[1])"})

    assert task.result == 3


@pytest.mark.parametrize(
    "start",
    [
        "in_thread",
        "lambda f: in_thread(lambda: (kept['go'].wait(), in_thread(f)))",
        "lambda f: threading.Timer(0, f).start()",
        "lambda f: _thread.start_new_thread(f, ())",
        "pool.submit",
    ],
)
def test_a_thread_that_outlives_its_task_gets_errors_and_never_the_next_task(shared, start):
    first, second = run(shared, {"run": f"leave({start})"}, {"give": "collect()"})

    assert [f"task {first.id}" in str(seen) for seen in second.result] == [True] * 8
    assert all("has ended" in seen for seen in second.result)
    assert first.meta_data == second.meta_data == {}


def test_a_lasting_pool_works_for_whichever_task_gives_it_a_job(shared):
    for task in run(shared, *[{"give": "in_pool()"}] * 2):
        assert task.result == [task.id, task.id]


def test_what_a_constructor_or_a_late_import_sets_up_is_kept(shared):
    for task in run(shared, {}, {}, model="built"):
        assert task.result == [task.id, "kept", "kept"]


@pytest.mark.parametrize("then", ["1 / 0", "sys.exit(1)", "asyncio.get_running_loop().stop()"])
def test_an_asyncio_task_that_was_left_behind_does_not_fail_the_next_task(shared, then):
    [first] = run(shared, {"then": then}, model="leave.async")
    [second] = run(shared, {}, model="resume.async")

    assert f"task {first.id}, which started" in second.result[0]
    assert second.result[1] == second.id


@pytest.mark.parametrize(
    "change",
    [
        "signal.alarm(100); signal.setitimer(signal.ITIMER_PROF, 100, 100)",
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN); signal.signal(signal.SIGPIPE, print)",
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1]); "
        "signal.raise_signal(signal.SIGUSR1)",
        "os.chdir('/'); os.umask(0o777)",
        "os.environ.clear(); os.environ['TZ'] = 'JST-9'; time.tzset(); os.putenv('BARE', '1')",
        "os.close(0); os.close(1); os.close(2)",
        "os.dup2(os.open(os.devnull, os.O_WRONLY), 1)",
        "subprocess.call([sys.executable, '-Sc', 'import os; os.set_blocking(2, False)'])",
        "sys.stdout = open(1, 'w'); sys.stderr = None",
        "sys.stdout.reconfigure(encoding='ascii')",
        "socket.setdefaulttimeout(0.001); sys.setrecursionlimit(60)",
        "locale.setlocale(locale.LC_ALL, 'C')",
        "logging.disable(); random.seed(1)",
        "resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40)); os.nice(1)",
    ],
)
def test_the_next_task_finds_the_process_as_it_was(shared, change):
    look = {"give": "state()"}

    before, _, after = run(shared, look, {"run": change}, look)

    # A new worker has other addresses, and lacks what the constructor above has set up.
    if shared.wait_for_start(before.id)["pid"] != shared.wait_for_start(after.id)["pid"]:
        assert "setrlimit" in change
        assert "(40, 40)" not in after.result
    else:
        assert after.result == before.result


def test_a_timer_does_not_go_off_in_a_later_task_of_the_same_batch(shared):
    timers = "signal.setitimer(0, 0.2); faulthandler.dump_traceback_later(0.2, exit=True)"

    run(shared, *[{}] * 30, {"run": timers}, {"run": "time.sleep(0.4)"})


def test_a_frame_that_a_signal_handler_tears_ends_that_worker_only(shared):
    script = """
def tear(fd, data, write=os.write):
    if len(data) > 100_000:
        write(fd, data[:1000])
        raise TimeoutError
    return write(fd, data)
os.write = tear
use("update_meta")
"""
    torn = shared.queue.add("do", {"run": script})

    run(shared, {})

    assert shared.queue.get(torn).error_type == "WorkerDied"


@linux_only
@pytest.mark.parametrize(
    ("ending", "error_type"), [("time.sleep(600)", "Timeout"), ("os._exit(0)", "WorkerDied")]
)
def test_a_detached_program_is_killed_with_its_worker(shared, ending, error_type):
    task_id = shared.queue.add("do", {"run": f"detach(); {ending}"}, timeout=2)

    shared.wait_for(task_id, "Error", error_type=error_type)

    wait_until(lambda: not is_alive(shared.journal("helper", id=task_id)[0]["helper"]))


@linux_only
def test_a_detached_program_outlives_an_orderly_stop_but_not_a_killed_processor(project, queue):
    project.add_services(SERVICES)
    queue.add("do", {"run": "detach()"})
    project.drain()
    spared = psutil.Process(project.journal("helper")[0]["helper"])
    try:
        task_id = queue.add("do", {"run": "detach(); time.sleep(600)"})
        processor = project.start()
        [entry] = wait_until(lambda: project.journal("helper", id=task_id))

        processor.kill()

        wait_until(lambda: not is_alive(entry["helper"]))
        assert is_alive(spared.pid)
    finally:
        spared.kill()


def test_a_processor_that_is_pid_1_reaps_orphans(project, queue):
    options = ["--pid", "--fork", "--kill-child", "--mount-proc"]
    options += ["--map-root-user"] if os.geteuid() else []
    if not shutil.which("unshare") or subprocess.call(["unshare", *options, "true"]):
        pytest.skip("this system gives no PID namespace")
    project.add_services(SERVICES)
    script = "subprocess.check_output('for n in 1 2 3 4 5; do sleep 0.1 & done', shell=True)"
    container = project.spawn(*options, QUEUE, "processor", program="unshare")

    [task] = run(project, {"run": script, "give": "os.getppid()"})

    assert task.result == 1
    wait_until(lambda: all(is_alive(each.pid) for each in container.descendants()))
