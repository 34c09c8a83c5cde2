"""The examples in docs/dashboard.md."""

import runpy
import subprocess
import sys
from contextlib import chdir
from types import SimpleNamespace

import pytest
from werkzeug import Client, Response

from tests.support.manual import blocks, save_files
from tests.support.programs import require_program
from tests.support.project import REPOSITORY

pytestmark = pytest.mark.any_database


def test_the_dashboard_is_mounted_beside_an_application(project, monkeypatch):
    save_files(project, "dashboard.md")
    monkeypatch.setitem(sys.modules, "shop", SimpleNamespace(application=Response("the shop")))
    monkeypatch.setenv("QUEUED_WEB_PASSWORD", "sesame")
    with chdir(project.path):
        client = Client(runpy.run_path("wsgi.py")["application"])
    site = {"base_url": "https://shop.example.com", "auth": ("me", "sesame")}

    assert client.get("/", **site).text == "the shop"
    assert (
        'href="/queue/static/base.css"' in client.get("/queue", follow_redirects=True, **site).text
    )
    client.get("/queue/pause?category=a", **site)
    token = client.get_cookie("queued_csrf", "shop.example.com", "/queue")
    done = client.post("/queue/pause?category=a", data={"csrf_token": token.value}, **site)
    assert (token.secure, done.location, project.queue.paused()) == (True, "/queue/", ["a"])


def test_prometheus_accepts_the_configuration(project):
    [block] = blocks("dashboard.md", language="yaml")
    project.write("alerts.yml", (REPOSITORY / "deploy" / "alerts.yml").read_text())
    file = project.write("prometheus.yml", block.text)

    subprocess.run([require_program("promtool"), "check", "config", file], check=True)
