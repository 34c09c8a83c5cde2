"""A user's folder, with its configuration and services, and the `queue` command run in it."""

import contextlib
import json
import os
import subprocess
import sys
import sysconfig
import textwrap
from functools import cached_property
from pathlib import Path

import sqlalchemy

from tests.support.processes import Process, json_lines
from tests.support.waiting import wait_until

REPOSITORY = Path(__file__).parents[2]
QUEUE = str(Path(sysconfig.get_path("scripts"), "queue"))


class Project:
    """Starts with the services of `probes.py` and the default settings, but for a short poll."""

    def __init__(self, path, database_url=None):
        self.path = Path(path)
        self.database_url = database_url or f"sqlite:///{self.path / 'queue.db'}"
        self.config_file = self.path / "queued.toml"
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("QUEUED_", "NOTIFY_"))}
        self.processes = []
        self.settings = {}
        self.write("probes.py", Path(__file__).with_name("probes.py").read_text())
        self.configure(
            database_url=self.database_url, imports=["probes"], processor={"poll_interval": "100ms"}
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for process in self.processes:
            process.close()
        if "queue" in vars(self):
            self.queue.close()
        if "engine" in vars(self):
            self.engine.dispose()

    # Files

    def write(self, name, text):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text), encoding="utf-8")
        return file

    def configure(self, **settings):
        """Merge into queued.toml, as in `configure(defaults={"backoff": 0})`. None removes."""
        self.settings = _merged(self.settings, settings)
        lines = [f"{key} = {_toml(value)}\n" for key, value in self.settings.items()]
        self.write(self.config_file.name, "".join(lines))

    def add_services(self, source, module="services"):
        """Write a module and list it in `imports`."""
        self.write(f"{module}.py", source)
        self.configure(imports=list(dict.fromkeys([*self.settings.get("imports", []), module])))

    # Commands

    def run(self, *args, exit_code=0, input="", env=None, cwd=None):
        """Run `queue ARGS` to its end, and check its exit code unless that is None."""
        done = subprocess.run(
            [QUEUE, *map(str, args)],
            cwd=cwd or self.path,
            env=self.env | (env or {}),
            input=input,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=90,
        )
        assert exit_code in (None, done.returncode), f"exit {done.returncode}:\n{done.stderr}"
        return done

    def invoke(self, *args, exit_code=0, input=None, env=None):
        """Like `run`, but in this process: far cheaper, for commands that start no workers."""
        from click.testing import CliRunner

        from queued.cli import main

        env = dict.fromkeys(os.environ.keys() - self.env.keys()) | self.env | (env or {})
        with contextlib.chdir(self.path), self._forgetting_imports():
            done = CliRunner().invoke(
                main, [*map(str, args)], input, env, catch_exceptions=False, prog_name="queue"
            )
        assert exit_code in (None, done.exit_code), f"exit {done.exit_code}:\n{done.stderr}"
        return done

    def report(self, *args):
        """What `queue ARGS --json` prints, decoded."""
        return json.loads(self.invoke(*args, "--json").stdout)

    def spawn(self, *args, program=QUEUE, env=None, **popen):
        """Start `queue ARGS`, or another program, in the background. It ends with the project."""
        output = self.path / f"process-{len(self.processes) + 1}"
        popen = {"cwd": self.path, "env": self.env | (env or {}), **popen}
        self.processes.append(Process([program, *map(str, args)], output, **popen))
        return self.processes[-1]

    def start(self, *args, **options):
        """Start `queue processor ARGS` and wait until it is connected."""
        processor = self.spawn("processor", *args, **options)
        processor.wait_for_log("processor started")
        return processor

    def drain(self, *args, **options):
        """Run `queue processor --stop-when-empty ARGS`, and return it once it has exited 0."""
        processor = self.spawn("processor", "--stop-when-empty", *args, **options)
        assert processor.wait() == 0, processor.stderr
        return processor

    # The database

    @cached_property
    def queue(self):
        """A client made from the configuration as it stands at first use."""
        from queued import Queue

        return Queue.from_config(self.config_file)

    @cached_property
    def engine(self):
        """An application's own SQLAlchemy engine on the same database."""
        if self.database_url.startswith("sqlite"):
            return sqlalchemy.create_engine(self.database_url, connect_args={"timeout": 30})
        driver = "mysql+pymysql" if self.database_url.startswith("mysql") else "postgresql+psycopg"
        url = sqlalchemy.make_url(self.database_url).set(drivername=driver)
        return sqlalchemy.create_engine(url, pool_pre_ping=True)

    def sql(self, statement, **parameters):
        """Commit one statement with `:name` parameters, and return its rows as tuples."""
        with self.engine.begin() as connection:
            result = connection.execute(sqlalchemy.text(statement), parameters)
            return [tuple(row) for row in result] if result.returns_rows else []

    def run_script(self, script):
        """Run several statements, as the database's own shell would."""
        if self.engine.name == "mysql":
            url = self.engine.url
            shell = ["mariadb", "--no-defaults", f"-h{url.host}", f"-P{url.port}"]
            shell += [f"-u{url.username}", f"-p{url.password}", url.database]
            subprocess.run(shell, input=script, text=True, check=True)
            return
        with self.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            driver = connection.connection.driver_connection
            getattr(driver, "executescript", driver.execute)(script)

    def wait_for(self, task_id, status, **columns):
        """The task, once it has this status and these values."""
        wanted = {"status": status, **columns}

        def reached():
            task = self.queue.get(task_id)
            return all(getattr(task, name) == value for name, value in wanted.items()) and task

        try:
            return wait_until(reached, f"task {task_id} to have {wanted}")
        except AssertionError as error:
            raise AssertionError(f"{error}; it is {self.queue.get(task_id)}") from None

    # What the services did

    def journal(self, event=None, **fields):
        """The entries written by `probes.note` that have this event and these values."""
        file = self.path / "journal.jsonl"
        wanted = fields if event is None else {"event": event, **fields}
        entries = json_lines(file.read_text()) if file.exists() else []
        return [entry for entry in entries if wanted.items() <= entry.items()]

    def starts(self, **fields):
        """The ids of the tasks that started, in order, once per start."""
        return [entry["id"] for entry in self.journal("start", **fields)]

    def wait_for_start(self, task_id, **fields):
        """The journal's entry for the task's start; its `pid` is the worker's."""
        what = f"task {task_id} to start"
        return wait_until(lambda: self.journal("start", id=task_id, **fields), what)[0]

    def open_gate(self, name="gate"):
        (self.path / f"{name}.open").touch()

    @contextlib.contextmanager
    def _forgetting_imports(self):
        """The next project has modules of the same names."""
        path, modules = list(sys.path), set(sys.modules)
        try:
            yield
        finally:
            sys.path[:] = path
            for name in sys.modules.keys() - modules:
                file = getattr(sys.modules[name], "__file__", None)
                if file and Path(file).resolve().is_relative_to(self.path.resolve()):
                    del sys.modules[name]


def _merged(old, new):
    merged = dict(old)
    for key, value in new.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = _merged(old.get(key, {}), value) if isinstance(value, dict) else value
    return merged


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str)
