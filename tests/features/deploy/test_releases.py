"""Release folders behind a link named `current`, which a deployment switches."""

import fcntl
import shutil
import signal
import site
import sys
import venv
from pathlib import Path

import psutil
import pytest

import queued
from tests.support.project import QUEUE
from tests.support.waiting import wait_until

pytestmark = pytest.mark.any_database

SERVICES = """
    import os
    import shutil
    import sys
    from pathlib import Path

    from queued import service

    @service("where")
    def where(payload):
        import late
        return {
            "module": late.RELEASE,
            "file": Path("NAME").read_text(),
            "python": sys.prefix,
            "program": shutil.which("queue"),
        }

    @service("die")
    def die(payload):
        os._exit(1)
"""
REFUSED = "reload failed, so nothing has changed"


class Site:
    """A folder with `releases/` and the link. Each release has a command named after it."""

    def __init__(self, project, link="current"):
        self.project = project
        self.link = project.path / link
        self.releases = project.path.resolve() / "releases"
        self.settings = f'database_url = "{project.database_url}"'

    def build(self, name, own_venv=False):
        files = {
            "NAME": name,
            "late.py": f"RELEASE = {name!r}",
            "services.py": SERVICES,
            "queued.toml": f"""
                {self.settings}
                imports = ["services"]
                processor = {{workers = 1, poll_interval = "100ms"}}
                defaults.max_executions = 1
                services.{name}.command = ["cat", "NAME"]
            """,
        }
        for file, text in files.items():
            self.project.write(f"releases/{name}/{file}", text)
        if own_venv:
            build_venv(self.releases / name / ".venv")
        return self.releases / name

    def switch(self, name):
        new = self.link.with_name("next")
        new.symlink_to(Path("releases", name))
        new.replace(self.link)

    def start(self, *options, flags=(), **popen):
        popen = {"cwd": self.link, "env": {"PWD": str(self.link)}, **popen}
        processor = self.project.spawn(*options, "processor", *flags, **popen)
        processor.wait_for_log("waiting for the lock" if flags else "processor started")
        return processor

    def result(self, model):
        task = self.project.queue.add(model)
        return self.project.wait_for(task, "Complete").result

    def replace_worker(self):
        self.project.wait_for(self.project.queue.add("die"), "Error")

    def assert_runs(self, name):
        found = self.result("where")
        assert (found["module"], found["file"], self.result(name)) == (name, name, name)
        return found


def build_venv(folder):
    """Make an environment with its own copy of queued, which borrows the dependencies."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    shutil.copytree(queued.__path__[0], packages / "queued")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    command = folder / "bin" / "queue"
    command.write_text(f"#!{folder}/bin/python\nfrom queued.cli import run\nrun()\n")
    command.chmod(0o755)


def reload(processor, answer="processor reloaded"):
    before = len(processor.logs(answer))
    processor.signal(signal.SIGHUP)
    return wait_until(lambda: processor.logs(answer)[before:], answer)[0]


@pytest.fixture
def shop(project):
    return Site(project)


@pytest.mark.parametrize("how", ["from a shell", "by a manager", "with --config"])
def test_a_switch_takes_effect_at_the_reload_and_not_before(project, how):
    shop = Site(project, "current" if how == "by a manager" else "live")
    old, new = shop.build("one"), shop.build("two")
    shop.switch("one")
    options = ["--config", shop.link / "queued.toml"] if how == "with --config" else []
    processor = shop.start(*options, env={"PWD": str(shop.link) if "shell" in how else "/"})

    shop.switch("two")
    shop.replace_worker()
    shop.assert_runs("one")

    assert reload(processor)["folder"] == str(new)
    shutil.rmtree(old)
    shop.replace_worker()
    shop.assert_runs("two")
    assert "already running" in project.run("processor", cwd=shop.link).stdout
    assert processor.stop() == 0


def test_a_broken_release_leaves_the_old_one_running(shop):
    shop.build("one")
    (shop.build("two") / "services.py").write_text("def broken(:")
    shop.switch("one")
    processor = shop.start()

    shop.switch("two")
    assert "SyntaxError" in reload(processor, REFUSED)["reason"]

    shop.replace_worker()
    shop.assert_runs("one")


@pytest.mark.parametrize("how", ["link", "rename"])
def test_a_deleted_release_is_left_for_its_successor_without_a_signal(shop, how):
    old, new = shop.build("one"), shop.build("two")
    shop.switch("one")
    processor = shop.start(cwd=old, env={})

    if how == "link":
        shop.switch("two")
        shutil.rmtree(old)
    else:
        trash = old.rename(old.with_name("trash"))
        new.rename(old)
        shutil.rmtree(trash)

    processor.wait_for_log("processor reloaded")
    shop.assert_runs("two")


def test_each_release_may_have_its_own_virtual_environment(shop):
    old, new = shop.build("one", own_venv=True), shop.build("two", own_venv=True)
    shop.switch("one")
    path = f"{old}/.venv/bin:{shop.project.env['PATH']}"
    processor = shop.start(program=shop.link / ".venv/bin/queue", env={"PATH": path})

    shop.switch("two")
    shop.replace_worker()
    assert shop.assert_runs("one")["python"] == str(old / ".venv")
    reload(processor)
    shutil.rmtree(old)

    def guards():
        children = psutil.Process(processor.pid).children()
        return [c for c in children if c.status() != "zombie" and "guard.py" in str(c.cmdline())]

    guards()[0].kill()
    wait_until(lambda: [guard for guard in guards() if str(new) in guard.cmdline()[-1]])
    shop.replace_worker()
    found = shop.assert_runs("two")
    assert (found["python"], found["program"]) == (f"{new}/.venv", f"{new}/.venv/bin/queue")

    (protocol,) = shop.build("three", own_venv=True).glob(".venv/lib/*/*/queued/worker/protocol.py")
    protocol.write_text(protocol.read_text() + "# Another version.\n")
    shop.switch("three")
    assert "needs a restart" in reload(processor, REFUSED)["reason"]
    assert processor.stop() == 0


def test_shared_folders_may_be_linked_into_each_release(shop, project):
    shop.settings = ""
    shared = project.path / "shared 100%41?#"
    shared.mkdir()
    project.configure(database_url=None, state_dir=str(shared))
    for name in "one", "two":
        (shop.build(name) / ".queued").symlink_to(shared)
        (shop.releases / name / ".venv").symlink_to(sys.prefix)
    shop.switch("one")
    processor = shop.start(".venv/bin/queue", program=shop.releases / "one/.venv/bin/python")

    shop.switch("two")
    reload(processor)
    shutil.rmtree(shop.releases / "one")

    shop.replace_worker()
    shop.assert_runs("two")
    assert "already running" in project.run("processor", cwd=shop.link).stdout
    assert processor.stop() == 0
    assert not processor.logs("the database is inside a release folder")


def test_a_database_inside_the_release_is_kept_and_reported(shop, project):
    shop.settings = ""
    file = shop.build("one") / ".queued/queue.db"
    shop.build("two")
    project.configure(database_url=f"sqlite:///{file}")
    shop.switch("one")
    processor = shop.start("--config", shop.link / "queued.toml")

    shop.switch("two")
    reload(processor)

    shop.assert_runs("two")
    assert processor.wait_for_log("the database is inside a release folder")["kept"] == str(file)


def test_a_release_that_names_another_database_is_refused(shop):
    shop.build("one")
    shop.settings = 'database_url = "sqlite:///other.db"'
    shop.build("two")
    shop.switch("one")
    processor = shop.start()

    shop.switch("two")

    assert "database_url has changed" in reload(processor, REFUSED)["reason"]


def test_a_processor_that_stood_by_starts_in_the_latest_release(shop, project):
    shop.settings += f'\nstate_dir = "{project.path}/state"'
    old = shop.build("one")
    shop.build("two")
    shop.switch("one")
    first = shop.start()
    shop.start(flags=["--wait-for-lock"])

    shop.switch("two")
    shutil.rmtree(old)
    first.stop()

    shop.assert_runs("two")


def test_a_reload_that_comes_while_the_processor_starts_is_not_lost(shop, project):
    old, _ = shop.build("one"), shop.build("two")
    shop.switch("one")
    project.drain(cwd=old)
    (guard,) = old.glob(".queued/*.guard")

    with guard.open() as held:  # As if its predecessor's workers were still ending.
        fcntl.flock(held, fcntl.LOCK_EX)
        processor = project.spawn("processor", cwd=shop.link)
        files = psutil.Process(processor.pid).open_files
        wait_until(lambda: str(guard) in [file.path for file in files()])
        shop.switch("two")
        processor.signal(signal.SIGHUP)

    shop.assert_runs("two")


def test_code_may_come_from_a_link_in_pythonpath_alone(shop, project):
    old, _ = shop.build("one"), shop.build("two")
    shop.switch("one")
    project.add_services(
        """
        import late
        from queued import service

        service("release")(lambda payload: late.RELEASE)
        """,
        module="outside",
    )
    processor = project.start(env={"PYTHONPATH": str(shop.link)})
    assert shop.result("release") == "one"

    shop.switch("two")
    shutil.rmtree(old)

    processor.wait_for_log("processor reloaded")
    assert shop.result("release") == "two"


def test_a_client_keeps_its_linked_database_when_its_release_is_deleted(shop, project):
    shop.settings = ""
    old = shop.build("one")
    (old / ".queued").symlink_to(project.path.parent)  # The folder of its queue.db.
    with queued.Queue.from_config(old / "queued.toml") as client:
        shutil.rmtree(old)
        task = client.add("echo")

    assert project.queue.get(task).model == "echo" and not old.exists()


def test_a_command_in_a_deleted_folder_needs_an_absolute_configuration(project):
    def run(*args):
        script = 'mkdir gone && cd gone && rmdir ../gone && exec "$@"'
        process = project.spawn("-c", script, "sh", QUEUE, *args, program="sh")
        return process.wait(), process.stderr

    code, errors = run("status")
    assert code == 78 and "the current folder has been deleted" in errors

    task = project.queue.add("echo")
    assert run("--config", project.config_file, "processor", "--stop-when-empty")[0] == 0
    assert project.queue.get(task).status == "Complete"
