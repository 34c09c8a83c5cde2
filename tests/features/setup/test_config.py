import re
import tomllib

import pytest

from queued import ConfigError, Queue
from queued.config import load_config
from tests.features.cli.references import SECTIONS
from tests.support import manual
from tests.support.assertions import assert_clear_message
from tests.support.ports import free_port
from tests.support.project import REPOSITORY

pytestmark = pytest.mark.any_database

EXAMPLE = (REPOSITORY / "config.example.toml").read_text()


def test_the_example_loads_as_it_stands(project):
    project.write("queued.toml", EXAMPLE)

    assert project.report("status")["categories"] == []


def test_every_commented_setting_of_the_example_is_valid(project, monkeypatch):
    everything = re.sub(r"^# (?=\[|\w+ = )", "", EXAMPLE, flags=re.MULTILINE)
    assert {"schema", "categories", "schedules", "rabbitmq"} <= tomllib.loads(everything).keys()
    project.write("queued.toml", everything.replace("queue@db", f"queue@127.0.0.1:{free_port()}"))
    monkeypatch.setenv("CARRIER_KEY", "key")
    monkeypatch.setenv("AMQP_URL", f"amqp://127.0.0.1:{free_port()}")

    Queue.from_config(project.config_file).close()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[processor]\nworker = 2", ['"worker"', "[processor]", '"workers"']),
        ("import = []", ['"import"', '"imports"']),
        ("[procesor]", ['"procesor"', '"processor"']),
        ('[categories."order:*"]\nbackof = 1', ['"backof"', "order:*", '"backoff"']),
        ('[services.a]\ntaget = "a:b"', ['"taget"', '"target"']),
        ("[processor]\nworkers = 0", ["workers"]),
        ('[processor]\nworkers = "many"', ["workers"]),
        ("[processor]\nbatch_size = 0", ["batch_size"]),
        ('[processor]\nlease = "a while"', ["lease", "a while"]),
        ("[processor]\npoll_interval = -1", ["poll_interval"]),
        ('[processor]\nmax_worker_memory = "lots"', ["max_worker_memory"]),
        ("[defaults]\nmax_executions = -1", ["max_executions"]),
        ('[categories.a]\non_error = "hold"\nconcurrency = 2', ["hold", "concurrency"]),
        ('state_dir = "${NOT_SET_ANYWHERE}"', ["NOT_SET_ANYWHERE"]),
        ("imports = []\n[processor", ["queued.toml"]),
        ("[processor]\nworkers = true", ["workers", "number"]),
        ("[processor]\nmax_worker_memory = 512", ["max_worker_memory", '"512MB"']),
        ("[processor]\nlease = 30s", ["line 2", '"10m"']),
        ("auto_migrate = False", ["true or false"]),
        ("state_dir = \u201cvar\u201d", ["line 1", "straight"]),
        ('state_dir = "C:\\Users\\shop"', ["single quotes"]),
        ("notify = true\nnotify = false\n", ["line 2", "once"]),
        ("[categories.order:*]", ['[categories."order:*"]']),
        ('[services.shop.label]\ntarget = "a:b"', ['[services."shop.label"]']),
        ('[services]\nlabel = "a:b"', ["label", "section of its own"]),
        ('[services.a]\ncommand = "php job.php"', ["command", "list"]),
        ("[processor]\nimports = []", ['"imports"', "at the top"]),
        ("workers = 2", ['"workers"', "belongs in [processor]"]),
        ('[defaults]\non_error = "hold"', ["belongs in a category"]),
        ('[defaults]\nlimit = "api"', ['"api"', "[limits.api]"]),
        ("[limits.api]\nrate = 5", ["rate in [limits.api]", '"5/s"']),
        ('[categories.a]\nrate = "5/s"', ["[limits.NAME]"]),
        ("[defaults]\nretries = 2", ["max_executions, which counts"]),
        ('[limits.api]\nper = "category"', ["[limits.api]", "running = 20"]),
        ("[limits.api]\nrunning = 0", ["running in [limits.api]"]),
        ('[limits.api]\nrunning = 1\nper = "tenant"', ["per in [limits.api]", "family"]),
        ('[limits.api]\nrate = "fast"', ["rate in [limits.api]", '"5/s"']),
        ('[categories.a]\nwindows = ["nightly"]', ["windows in [categories.a]", "Mon-Fri"]),
        ('[categories.a]\ntimezone = "europe/pariss"', ["timezone", '"Europe/Paris"']),
        ('[schedules.a]\nmodel = "a"\ncron = "often"', ["cron in [schedules.a]", "*/10"]),
        ('[schedules.a]\ncron = "* * * * *"', ["model in [schedules.a] is required"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named_with_its_file_and_exits_78(project, text, words):
    project.write("queued.toml", text)

    assert_clear_message(project.invoke("status", exit_code=78), "queued.toml", *words)


@pytest.mark.parametrize(
    "text", ["database_url = postgresql://a:hunter2@db/shop", 'database_url = ["a:hunter2@db"]']
)
def test_a_mistake_never_repeats_a_password(project, text):
    project.write("queued.toml", text)

    assert "hunter2" not in project.invoke("status", exit_code=78).stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(project, encoding):
    project.config_file.write_bytes('# Shop\r\nstate_dir = "café"\r\n'.encode(encoding))

    assert load_config(project.config_file).state_path == project.path / "café"


def test_another_encoding_is_refused_with_the_line(project):
    project.config_file.write_bytes('# Shop\r\nstate_dir = "café"'.encode("cp1252"))

    assert_clear_message(project.invoke("status", exit_code=78), "line 2", "UTF-8")


def test_values_may_be_typed_loosely(project):
    project.configure(
        imports="probes",
        state_dir="$${HOME}",
        processor={"workers": "${NOT_SET_ANYWHERE:-7}"},
        categories={"a": {"on_error": "Hold", "windows": "MON-fri 9:00-17:00"}},
        schedules={"a": {"model": "a", "cron": "@Daily"}},
    )

    config = load_config(project.config_file)

    assert (config.imports, config.processor.workers) == (["probes"], 7)
    assert config.state_dir.name == "${HOME}"
    assert config.schedules["a"].cron == "0 0 * * *"
    assert config.rules().category("a")[1:4] == ("hold", 1, ["MON-fri 9:00-17:00"])


def test_the_example_shows_every_key_and_the_true_defaults(project):
    project.write("queued.toml", EXAMPLE)
    project.write("empty.toml", "")
    keys = {key for section in SECTIONS.values() for key in section.key_names()}

    example, empty = (load_config(project.path / name) for name in ("queued.toml", "empty.toml"))

    assert example.model_dump() == empty.model_dump()
    assert [key for key in keys if not re.search(rf"\b{key} = |[\[.]{key}[\].]", EXAMPLE)] == []


def test_the_manuals_example_loads(project):
    manual.save_files(project, "configuration.md")

    assert load_config(project.config_file).rules().category("order:7").on_error == "hold"


def test_the_client_raises_the_same_mistakes(project):
    project.configure(processor={"worker": 2})

    with pytest.raises(ConfigError, match="workers"):
        Queue.from_config(project.config_file)


@pytest.mark.parametrize(
    ("env", "folder"), [({"A": "a"}, "a-fallback"), ({"A": "a", "B": 'b "c"'}, 'a-b "c"')]
)
def test_variables_are_read_from_the_environment(project, env, folder):
    project.write("queued.toml", 'state_dir = "${A}-${B:-fallback}"  # not ${THIS_ONE}')

    project.invoke("status", env=env)

    assert (project.path / folder / "queue.db").exists()


def test_paths_and_imports_start_at_the_files_folder(project, tmp_path):
    project.configure(database_url=None, state_dir="var")
    task_id = project.queue.add("echo")

    project.run("--config", project.config_file, "processor", "--stop-when-empty", cwd=tmp_path)

    assert project.queue.get(task_id).status == "Complete"
    assert (project.path / "var" / "queue.db").exists()
    assert list(tmp_path.iterdir()) == [project.path]


def test_an_exact_category_wins_then_the_longest_prefix(project):
    limits = {"order:7": 1, "o*": 5, "order:*": 2, "order:7*": 4}
    project.configure(
        defaults={"backoff": 0},
        categories={name: {"max_executions": limit} for name, limit in limits.items()},
    )
    expected = {"order:7": 1, "order:70": 4, "order:8": 2, "other": 5, "mail": 10}
    project.queue.add_many({"model": "fail", "run_category": name} for name in expected)

    project.drain("--workers", 1)

    assert dict(project.sql("SELECT run_category, number_of_trials FROM queue")) == expected
