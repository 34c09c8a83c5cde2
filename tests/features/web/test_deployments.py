"""The dashboard among real neighbours: Prometheus, a TLS proxy, an ASGI server and Firefox."""

import asyncio
import contextlib
import re
import socket
import ssl
import subprocess
from urllib.parse import urlsplit

import httpx
import pytest
from asgiref.wsgi import WsgiToAsgi

from queued.web import create_app
from queued.web.access import FREE_GUESSES, LONGEST_WAIT, Throttle
from tests.support.clock import Clock
from tests.support.dashboard import add_failed, sign_in_link, start_web
from tests.support.firefox import Firefox
from tests.support.ports import free_port
from tests.support.programs import require_program
from tests.support.project import REPOSITORY
from tests.support.prometheus import Prometheus
from tests.support.waiting import wait_until

pytestmark = pytest.mark.any_database

NGINX = """
daemon off; master_process off; pid nginx.pid; events {}
http {
  access_log off;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .;
  scgi_temp_path .;
  server {
    listen 127.0.0.1:PORT ssl; ssl_certificate tls.pem; ssl_certificate_key tls.key;
    location / {
      proxy_pass http://DASHBOARD; proxy_redirect off;
      proxy_set_header Host $http_host; proxy_set_header X-Forwarded-Proto $scheme;
    }
  }
}
"""


def test_prometheus_scrapes_the_metrics_and_fires_the_alerts(project):
    project.configure(categories={"held": {"on_error": "hold"}, "unused:*": {}})
    add_failed(project, run_category="held")
    project.queue.add("echo")
    project.sql("UPDATE queue SET holds = (id = 1), created = '2020-01-01 00:00:00'")
    project.queue.publish("order.paid", {})
    # The rules as they are shipped, but without their minutes of patience.
    rules = re.sub(r"for: \w+", "for: 0s", (REPOSITORY / "deploy" / "alerts.yml").read_text())
    server, url = start_web(project)
    prometheus = Prometheus(project, url, [project.write("alerts.yml", rules)])

    def firing():
        found = prometheus.query('ALERTS{alertstate="firing"}')
        return {labels["alertname"].removeprefix("Queued") for labels, _ in found}

    expected = {"NoProcessor", "CategoryHeld", "FallingBehind", "EventsUnsent"}
    wait_until(lambda: firing() == expected, f"{expected} to fire", interval=0.2)
    assert [value for _, value in prometheus.query("queued_unsent_events")] == [1]
    for metric, series in ("tasks", 5), ("blocked", 3), ("outcomes_total", 2):
        unused = prometheus.query(f'queued_{metric}{{category="unused:*"}}')
        assert [value for _, value in unused] == [0] * series

    server.stop()
    wait_until(lambda: firing() == {"Unreachable"}, "Unreachable to fire alone", interval=0.2)


def listens(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


def test_behind_a_tls_proxy_redirects_and_cookies_stay_secure(project):
    add_failed(project)
    url = start_web(project, "--prefix", "/queue", env={"QUEUED_WEB_PASSWORD": "sesame"})[1]
    certify = "req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout tls.key -out tls.pem -addext"
    command = [require_program("openssl"), *certify.split(), "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=project.path, check=True, capture_output=True)
    port = free_port()
    text = NGINX.replace("PORT", str(port)).replace("DASHBOARD", urlsplit(url).netloc)
    options = ["-p", project.path, "-e", "stderr", "-c", project.write("nginx.conf", text)]
    project.spawn(*options, program=require_program("nginx"))
    wait_until(lambda: listens(port), "nginx to listen")
    site = f"https://127.0.0.1:{port}/queue"
    trust = ssl.create_default_context(cafile=project.path / "tls.pem")

    with httpx.Client(
        verify=trust, auth=("me", "sesame"), follow_redirects=True, trust_env=False
    ) as client:
        for start, end in ("", "/"), ("/tasks/find?id=1", "/tasks/1"), ("/tasks//1", "/tasks/1"):
            assert client.get(site + start).raise_for_status().url == site + end
        client.get(f"{site}/retry?id=1")
        form = {"csrf_token": client.cookies["queued_csrf"]}
        retry = f"{site}/retry?id=1&back=/errors"
        for origin in f"http://127.0.0.1:{port}", "https://127.0.0.1":
            assert client.post(retry, data=form, headers={"Origin": origin}).status_code == 403
        done = client.post(retry, data=form, headers={"Origin": f"https://127.0.0.1:{port}"})

        assert (done.url, "Retried 1 task." in done.text) == (f"{site}/errors", True)
        assert {cookie.secure for cookie in client.cookies.jar} == {True}


@pytest.mark.parametrize(
    ("address", "status"),
    [("127.0.0.1", 200), ("::ffff:127.0.0.1", 200), ("192.0.2.7", 403), ("2001:db8::1", 403)],
)
def test_under_asgi_only_loopback_gets_the_metrics_without_a_password(queue, address, status):
    # The address exists only in the ASGI scope; nothing connects to it.
    transport = httpx.ASGITransport(WsgiToAsgi(create_app(queue)), client=(address, 5000))

    async def visit():
        async with httpx.AsyncClient(transport=transport) as client:
            return await client.get(
                "http://localhost/metrics", headers={"X-Forwarded-For": "127.0.0.1"}
            )

    assert asyncio.run(visit()).status_code == status


def test_wrong_passwords_are_slowed_down_but_lock_out_no_one_else(make_app, queue, monkeypatch):
    clock = Clock()
    monkeypatch.setattr("queued.web.access.Throttle", lambda: Throttle(clock))
    app = make_app(queue, password="sesame")
    signed_in, stranger = app.test_client(), app.test_client(use_cookies=False)

    def ask(client, password, **options):
        return client.get("/errors", auth=("me", password), **options)

    assert ask(signed_in, "sesame").status_code == 200
    assert {ask(stranger, f"wrong {n}").status_code for n in range(FREE_GUESSES)} == {401}
    waits = []
    for n in range(7):
        refused = ask(stranger, "sesame")
        assert refused.status_code == 429
        waits.append(int(refused.headers["Retry-After"]))
        clock.now += waits[-1]
        assert ask(stranger, f"still wrong {n}").status_code == 401

    assert waits == [1, 2, 4, 8, 16, LONGEST_WAIT, LONGEST_WAIT]
    assert ask(signed_in, "sesame").status_code == 200
    assert ask(stranger, "sesame", environ_base={"REMOTE_ADDR": "192.0.2.7"}).status_code == 200


def test_in_firefox_ticks_follow_their_task_and_pages_refresh(project, queue):
    queue.add_many([{"model": "echo"}] * 3)
    server, url = start_web(project)
    ticked = "[...document.querySelectorAll('tbody :checked')].map(box => box.value)"

    with Firefox(project) as firefox:

        def shows(text):
            wait_until(lambda: text in firefox.evaluate("document.body?.innerText ?? ''"), text)

        firefox.call("Navigate", url=sign_in_link(server))
        firefox.call("Navigate", url=f"{url}tasks")
        firefox.click("[name=id][value='2']")
        queue.add("echo")
        firefox.call("Refresh")
        assert firefox.evaluate(ticked) == ["2"]
        firefox.click("[formaction$=cancel]")
        shows("Cancel 1 task?")
        queue.add("echo")
        firefox.call("Back")
        assert firefox.evaluate(ticked) == ["2"]
        firefox.click("[formaction$=cancel]")
        firefox.click("form[method=post] button")
        shows("Cancelled 1 task.")
        assert [task.id for task in queue.list(status="Cancelled")] == [2]

        firefox.call("Navigate", url=url)
        queue.add("echo", run_category="latecomer")
        shows("latecomer")
