"""Assembles the Flask application, and turns errors into pages."""

from collections.abc import Iterable
from typing import Any

from flask import Flask, Response, make_response, render_template, request
from werkzeug.exceptions import (
    BadRequest,
    HTTPException,
    InternalServerError,
    NotFound,
    ServiceUnavailable,
)

from queued.client.queue import Queue
from queued.domain.task import Status
from queued.errors import InvalidInput, QueuedError, TaskNotFound
from queued.formatting import replace_invalid
from queued.web import (
    actions,
    editing,
    formats,
    limits,
    monitoring,
    navigation,
    pages,
    tasks,
    trails,
)
from queued.web.access import Access, Authorize
from queued.web.context import attach, check_database

MAX_REQUEST_BYTES = 64 * 1024


def create_app(
    queue: Queue,
    *,
    password: str | None = None,
    authorize: Authorize | None = None,
    allowed_hosts: Iterable[str] = (),
    read_only: bool = False,
) -> Flask:
    """Return the dashboard as a WSGI application, which can be mounted under any prefix.

    Its pages need a `password`, or an `authorize` function that is given each request's WSGI
    environment, and may return "read" for a viewer. With neither, it serves only /healthz, and
    /metrics on loopback. `allowed_hosts` are the names it is reached by.
    """
    return build_app(queue, Access(password, authorize, allowed_hosts, read_only=read_only))


def build_app(queue: Queue, access: Access) -> Flask:
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = MAX_REQUEST_BYTES
    app.jinja_options = {"trim_blocks": True, "lstrip_blocks": True, "finalize": formats.visible}
    app.jinja_env.filters.update(formats.FILTERS)
    app.jinja_env.globals.update(
        here=navigation.here, take_notice=navigation.take_notice, statuses=list(Status)
    )
    attach(app, queue)
    access.install(app)
    app.before_request(_require_database)
    app.after_request(navigation.keep_scheme)
    app.url_defaults(_replace_invalid_text)
    for module in pages, tasks, editing, actions, limits, trails, monitoring:
        app.register_blueprint(module.blueprint)
    app.register_error_handler(QueuedError, _queued_error_page)
    app.register_error_handler(HTTPException, _error_page)
    return app


def _require_database() -> None:
    if request.endpoint not in (None, "static", "monitoring.health"):
        check_database()


def _replace_invalid_text(endpoint: str, values: dict[str, Any]) -> None:
    """Let a link carry a name that is not valid UTF-8, as the page shows it."""
    values.update({key: replace_invalid(v) for key, v in values.items() if isinstance(v, str)})


def _queued_error_page(error: QueuedError) -> Response:
    kinds = {TaskNotFound: NotFound, InvalidInput: BadRequest, QueuedError: ServiceUnavailable}
    answer = next(answer for kind, answer in kinds.items() if isinstance(error, kind))
    return _error_page(answer(formats.sentence(error)))


def _error_page(error: HTTPException) -> Response:
    message = error.description
    if isinstance(error, InternalServerError):
        message = "This is a fault in the dashboard. Its log has the traceback."
    # Without a usable Host header there is no address to link to.
    if request.blueprint == "monitoring" or isinstance(request.routing_exception, BadRequest):
        response = Response(f"{formats.visible(message)}\n", mimetype="text/plain")
    else:
        # A page that waits for the database refreshes, and so recovers. A change is not repeated.
        live = isinstance(error, ServiceUnavailable) and request.method == "GET"
        page = render_template("problem.html", title=error.name, message=message, live=live)
        response = make_response(page)
    response.status_code = error.code or 500
    response.headers.extend(header for header in error.get_headers() if header[0] != "Content-Type")
    return response
