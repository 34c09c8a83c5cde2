"""Visiting the dashboard without a browser, and starting `queue web`."""

import re
from urllib.parse import urljoin

from bs4 import BeautifulSoup

from queued.web import create_app

# What Jinja, HTML, a URL or a Prometheus label would each take for its own syntax.
MARKUP = """<img src=x onerror="document.title='ran'">{{ 7*7 }}&amp; `a` ?#%\\ é"""


def open_app(queue, **options):
    """The dashboard, letting everyone in unless the options say otherwise."""
    access = {} if "password" in options else {"authorize": lambda environ: True}
    return create_app(queue, **access | options)


def text(element):
    return " ".join(element.get_text().split())


class Visitor:
    """Follows links and sends forms as a browser without scripts would."""

    def __init__(self, app):
        self.client = app.test_client()

    def open(self, address, status=200):
        return self._show(self.client.get(address, follow_redirects=True), status)

    def click(self, label, within="body"):
        [link, *_] = [a for a in self.page.select(f"{within} a") if text(a).startswith(label)]
        return self.open(link["href"])

    def confirm(self, **typed):
        form = self.page.select_one("form[method=post]")
        fields = {field["name"]: field["value"] for field in form.select("input")} | typed
        address = urljoin(self.address, form["action"])
        return self._show(self.client.post(address, data=fields, follow_redirects=True), 200)

    def text(self, selector="main"):
        return " ".join(self.texts(selector))

    def texts(self, selector):
        return [text(element) for element in self.page.select(selector)]

    def rows(self, within="main"):
        return [list(map(text, r.select("th, td"))) for r in self.page.select(f"{within} tbody tr")]

    def ids(self):
        return [int(box["value"]) for box in self.page.select("tbody [name=id]")]

    def _show(self, response, status):
        assert response.status_code == status, response.text
        self.address = response.request.full_path.rstrip("?")
        self.page = BeautifulSoup(response.text, "html.parser")
        return self


def add_failed(project, model="echo", error_type="ValueError", error="no paper", **options):
    task_id = project.queue.add(model, **options)
    project.sql(
        "UPDATE queue SET status = 'Error', error_type = :kind, error = :error,"
        " number_of_trials = 3, finished = created WHERE id = :id",
        kind=error_type,
        error=error,
        id=task_id,
    )
    return task_id


def start_web(project, *args, **options):
    """The process, and the address that it serves."""
    server = project.spawn("web", "--port", 0, *args, **options)
    return server, server.wait_for_log("dashboard started")["url"]


def sign_in_link(server):
    return re.search(r"http://\S+", server.stdout)[0]
