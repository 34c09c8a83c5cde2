"""The mounted dashboard, under real WSGI and ASGI servers."""

import socket

import httpx
import pytest
from bs4 import BeautifulSoup

from tests.support.dashboard import sign_in_link

SERVERS = {
    "wsgi": ["-m", "gunicorn", "--bind=fd://{fd}", "mysite.wsgi"],
    "asgi": ["-m", "uvicorn", "--fd={fd}", "mysite.asgi:application"],
}


@pytest.mark.any_database
@pytest.mark.parametrize("server", SERVERS)
def test_a_superuser_cancels_a_task_but_only_with_the_forms_token(site, server):
    site.manage("migrate")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, address = listener.fileno(), f"http://127.0.0.1:{listener.getsockname()[1]}"
        arguments = [each.format(fd=fd) for each in SERVERS[server]]
        site.project.spawn(*arguments, program=site.python, pass_fds=[fd])

    with httpx.Client(base_url=address, timeout=60, trust_env=False) as browser:
        task = browser.get("/order/théière").json()["task"]
        assert browser.get("/ops/queue/").status_code == 302
        browser.get("/sign-in/root")
        page = BeautifulSoup(browser.get(f"/ops/queue/tasks/{task}").text, "html.parser")
        assert "théière" in page.text
        confirm = browser.get(page.select_one("a[href*=cancel]")["href"])
        form = BeautifulSoup(confirm.text, "html.parser").select_one("form[method=post]")
        fields = {each["name"]: each["value"] for each in form.select("input[type=hidden]")}

        action = confirm.url.join(form["action"])
        stale = browser.post(action, data=fields | {"csrf_token": "stale"})
        assert (stale.status_code, site.queue.get(task).status) == (403, "Pending")
        done = browser.post(action, data=fields, follow_redirects=True)
        assert (done.status_code, site.queue.get(task).status) == (200, "Cancelled")
        assert browser.get("/ops/queue/static/base.css").headers["content-type"][:8] == "text/css"

        assert browser.get("/ops/queue/healthz").status_code == 200
        site.project.sql("ALTER TABLE queue RENAME TO elsewhere")
        assert browser.get("/ops/queue/healthz").status_code == 503


@pytest.mark.any_database
def test_manage_py_serves_it_behind_a_random_password(site):
    site.manage("migrate")
    server = site.project.spawn("manage.py", "queue", "web", "--port", 0, program=site.python)
    url = server.wait_for_log("dashboard started")["url"]

    with httpx.Client(base_url=url, follow_redirects=True, trust_env=False) as browser:
        assert [browser.get(page).status_code for page in ("", "metrics")] == [401, 200]
        assert browser.get(sign_in_link(server)).status_code == 200
