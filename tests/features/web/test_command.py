"""`queue web`, and the files that deploy it."""

import socket
import subprocess
import sys

import httpx
import pytest

from queued import ConfigError, InvalidInput
from queued.web.server import check_address, stored_password
from tests.support.dashboard import sign_in_link, start_web
from tests.support.ports import free_port
from tests.support.programs import require_program
from tests.support.project import QUEUE, REPOSITORY

pytestmark = pytest.mark.any_database


def test_it_serves_on_loopback_with_its_options_until_sigterm(project):
    options = ["--read-only", "--prefix", "queue/", "--allow-host", "ops.example"]
    server, url = start_web(project, *options, env={"QUEUED_WEB_PASSWORD": "sesame"})

    assert url.startswith("http://127.0.0.1:") and url.endswith("/queue/")
    with httpx.Client(base_url=url, headers={"Host": "ops.example"}, trust_env=False) as client:
        assert [client.get(page).status_code for page in ("", "metrics")] == [401, 401]
        client.auth = ("me", "sesame")
        assert 'href="/queue/tasks"' in client.get("").text
        assert client.get("pause?category=a").status_code == 403
    assert server.stop() == 0
    assert "sesame" not in server.stderr
    assert server.stdout == ""


@pytest.mark.every_database
def test_without_a_password_it_keeps_a_random_one_and_prints_a_link(project):
    server, url = start_web(project)
    file = project.path / ".queued" / "web-password"
    password, link = file.read_text(), sign_in_link(server)

    assert (file.stat().st_mode & 0o777, len(password) > 32) == (0o600, True)
    assert password not in server.stdout + server.stderr
    assert "token" not in server.stderr and str(file) in server.stdout
    with httpx.Client(base_url=url, follow_redirects=True, trust_env=False) as client:
        for page, status in ("tasks", 401), ("?token=", 401), ("healthz", 200), ("metrics", 200):
            assert client.get(page).status_code == status
        assert client.get("metrics", headers={"X-Forwarded-For": "192.0.2.7"}).status_code == 401
        assert "web-password" in client.get("").text
        assert client.get("tasks", auth=("me", password)).status_code == 200
        assert client.get(link).raise_for_status().url == url
        assert password not in str(client.cookies)

        server.stop()
        restarted = start_web(project)[1]
        assert client.get(restarted).status_code == 200
        client.cookies.clear()
        assert client.get(link.replace(url, restarted)).status_code == 401
        assert client.get(restarted, auth=("me", password)).status_code == 200


def test_the_link_of_a_read_only_dashboard_does_not_open_a_writable_one(project):
    viewer, writable = start_web(project, "--read-only")[0], start_web(project)[1]

    with httpx.Client(follow_redirects=True, trust_env=False) as client:
        assert client.get(sign_in_link(viewer)).status_code == 200
        assert client.get(writable).status_code == 401


def test_a_password_file_that_cannot_be_used_is_explained(tmp_path):
    file = tmp_path / "web-password"
    file.write_text("mine\n")
    file.chmod(0o600)
    assert stored_password(file) == "mine"

    for text, mode, fault in ("\n", 0o600, "is empty"), ("mine", 0o644, "open to every user"):
        file.write_text(text)
        file.chmod(mode)
        with pytest.raises(ConfigError, match=f"{fault}; delete it"):
            stored_password(file)
    with pytest.raises(ConfigError, match="or set QUEUED_WEB_PASSWORD"):
        stored_password(file / "web-password")


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "ops.example"])
def test_any_address_but_loopback_needs_a_password(host):
    with pytest.raises(InvalidInput, match="QUEUED_WEB_PASSWORD"):
        check_address(host, [], has_password=False)


def test_a_host_name_with_an_empty_password_is_wrong_usage(project):
    env = {"QUEUED_WEB_PASSWORD": ""}

    done = project.invoke("web", "--allow-host", "ops.example", env=env, exit_code=2)

    assert "QUEUED_WEB_PASSWORD" in done.stderr


def test_a_port_in_use_is_explained(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = project.invoke("web", "--port", taken.getsockname()[1], exit_code=1)

    assert "already in use; choose another --host or --port" in done.stderr


def test_a_missing_extra_is_explained(project):
    script = "import sys; sys.modules['flask'] = None; from queued.cli import main; main(['web'])"

    process = project.spawn("-c", script, program=sys.executable)

    assert process.wait() == 1
    assert process.stderr.startswith("Error: ") and "pip install '.[web]'" in process.stderr


def test_a_database_that_is_away_is_a_503_without_its_password(project, make_app):
    project.configure(database_url=f"postgresql://queue:sesame@127.0.0.1:{free_port()}/shop")
    client = make_app(project.queue).test_client()

    for address in "/", "/tasks", "/metrics", "/healthz":
        response = client.get(address)
        assert response.status_code == 503
        assert "sesame" not in response.text
    assert response.text == "The database does not answer.\n"


def test_systemd_finds_no_fault_in_the_unit(project):
    text = (REPOSITORY / "deploy" / "queued-web.service").read_text()
    unit = project.write("queued-web.service", text.replace("/srv/shop/.venv/bin/queue", QUEUE))

    done = subprocess.run(
        [require_program("systemd-analyze"), "verify", unit], capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    assert "queued-web.service" not in done.stdout + done.stderr  # an unknown key only warns


def test_the_alerts_fire_when_they_should():
    cases = REPOSITORY / "tests" / "features" / "web" / "alerts_test.yml"

    subprocess.run([require_program("promtool"), "test", "rules", cases], check=True)
