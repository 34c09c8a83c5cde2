"""Which configuration and database a command uses, and what it says when it cannot."""

import pytest

from queued import AsyncQueue, ConfigError, Queue
from tests.support.assertions import assert_clear_message
from tests.support.ports import free_port

pytestmark = pytest.mark.sqlite_only


def databases(project):
    return sorted(str(file.relative_to(project.path)) for file in project.path.rglob("*.db"))


def test_without_a_file_the_default_database_is_created_and_announced_once(project):
    project.config_file.unlink()

    first, second = project.run("add", "anything"), project.invoke("add", "anything")

    assert (first.stdout, second.stdout) == ("1\n", "2\n")
    assert ".queued/queue.db" in first.stderr
    assert second.stderr == ""
    assert databases(project) == [".queued/queue.db"]


@pytest.mark.parametrize(
    ("args", "env", "chosen"),
    [
        ([], {}, "queued.db"),
        ([], {"QUEUED_CONFIG": "env/env.toml"}, "env/env.db"),
        (["--config", "config.toml"], {"QUEUED_CONFIG": "env/env.toml"}, "config.db"),
        ([], {"QUEUED_DATABASE_URL": "sqlite:///variable.db"}, "variable.db"),
        (
            ["--database-url", "sqlite:///flag.db"],
            {"QUEUED_DATABASE_URL": "sqlite:///variable.db"},
            "flag.db",
        ),
    ],
    ids=["queued.toml", "QUEUED_CONFIG", "--config", "QUEUED_DATABASE_URL", "--database-url"],
)
def test_a_flag_beats_a_variable_which_beats_the_file(project, args, env, chosen):
    project.write("queued.toml", 'database_url = "sqlite:///queued.db"')
    project.write("config.toml", 'database_url = "sqlite:///config.db"')
    project.write("env/env.toml", 'database_url = "sqlite:///env.db"')

    project.invoke(*args, "status", env=env)

    assert databases(project) == [chosen]


def test_config_toml_is_read_when_there_is_no_queued_toml(project):
    project.config_file.unlink()
    project.write("config.toml", 'state_dir = "var"')

    project.invoke("status")

    assert databases(project) == ["var/queue.db"]


def test_a_named_file_that_is_missing_exits_78(project):
    done = project.invoke("--config", "absent.toml", "status", exit_code=78)

    assert_clear_message(done, "absent.toml")


@pytest.mark.parametrize(
    "args", [["add", "echo", "--no-check"], ["status"], ["list"], ["show", 1], ["db", "upgrade"]]
)
def test_a_database_that_cannot_be_reached_exits_1_without_its_password(project, args):
    port = free_port()
    project.configure(database_url=f"postgresql://queue:hunter2@127.0.0.1:{port}/shop")

    done = project.invoke(*args, exit_code=1)

    assert_clear_message(done, str(port))
    assert "hunter2" not in done.stderr


def test_a_file_that_is_not_a_database_is_named_and_left_alone(project):
    notes = project.write("notes.txt", "not a database\n" * 100)

    done = project.invoke("--database-url", f"sqlite:///{notes}", "status", exit_code=1)

    assert_clear_message(done, "notes.txt")
    assert notes.read_text() == "not a database\n" * 100


@pytest.mark.parametrize("url", ["oracle://127.0.0.1/shop", "not a url"])
def test_an_unusable_url_exits_78_and_says_what_is_supported(project, url):
    done = project.invoke("--database-url", url, "status", exit_code=78)

    assert_clear_message(done, "postgresql", "sqlite")


def test_a_url_given_for_the_file_is_refused_without_its_password(project):
    url = f"postgresql://queue:hunter2@127.0.0.1:{free_port()}/shop"

    done = project.invoke("--config", url, "status", exit_code=78)

    assert_clear_message(done, "--database-url")
    assert "hunter2" not in done.stderr


def test_a_tilde_in_a_sqlite_url_is_the_home_folder(project):
    home = {"HOME": str(project.path / "home")}

    project.invoke("--database-url", "sqlite:///~/shop.db", "status", env=home)

    assert databases(project) == ["home/shop.db"]


@pytest.fixture
def below(project):
    folder = project.path / "shop" / "orders"
    folder.mkdir(parents=True)
    return folder


@pytest.mark.parametrize("command", [("add", "echo", "--no-check"), ("processor",), ("web",)])
def test_a_command_makes_no_second_queue_below_a_project(project, below, command):
    done = project.run(*command, cwd=below, exit_code=78)

    assert_clear_message(done, str(project.config_file), "--config")
    assert list(below.iterdir()) == []


@pytest.mark.parametrize("kind", [Queue, AsyncQueue])
def test_a_client_makes_no_second_queue_below_a_project(project, below, monkeypatch, kind):
    monkeypatch.chdir(below)

    with pytest.raises(ConfigError) as raised:
        kind.from_config()

    assert str(project.config_file) in str(raised.value)
    assert list(below.iterdir()) == []


def test_a_queue_below_a_project_works_if_it_is_named_or_exists_already(project, below):
    add = "add", "echo", "--no-check"
    named = project.run("--database-url", "sqlite:///named.db", *add, cwd=below)
    (below / "queued.toml").touch()
    first = project.run(*add, cwd=below)
    (below / "queued.toml").unlink()

    second = project.run(*add, cwd=below)

    assert (named.stdout, first.stdout, second.stdout) == ("1\n", "1\n", "2\n")


def test_a_misnamed_file_is_pointed_out(project):
    project.config_file.rename(project.path / "queue.toml")

    assert "queue.toml is not read" in project.invoke("status").stderr
    assert "queue.toml is not read" in project.invoke("doctor").stdout


def test_the_plain_command_in_a_django_project_points_to_manage_py(project):
    project.config_file.unlink()
    project.write("manage.py", "")

    assert "run `python manage.py queue`" in project.invoke("status").stderr
    assert "run `python manage.py queue`" in project.invoke("doctor").stdout


def test_another_programs_config_toml_can_be_stepped_around(project):
    project.config_file.unlink()
    project.write("config.toml", 'title = "My site"')

    assert "create queued.toml" in project.invoke("status", exit_code=78).stderr


def test_a_database_that_is_refused_is_not_announced(project):
    project.write("queued.toml", 'schema = "queued"')

    assert "Creating" not in project.invoke("status", exit_code=78).stderr
