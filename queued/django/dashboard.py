"""Serves the dashboard, which is a WSGI application, from a view under WSGI or ASGI."""

from functools import lru_cache
from operator import itemgetter
from typing import Any

from django.conf import settings
from django.core.exceptions import PermissionDenied
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse
from django.shortcuts import resolve_url
from django.urls import NoReverseMatch, is_valid_path, reverse
from django.views.decorators.csrf import csrf_exempt

import queued.django

PERMISSION = "queued.use_dashboard"
VIEWER_PERMISSION = "queued.view_dashboard"
# The key of the WSGI environment that says what the visitor may do.
_ROLE = "queued.role"


@csrf_exempt  # The dashboard checks a token of its own, and the request's origin.
def dashboard(request: HttpRequest, page: str = "") -> HttpResponse:
    user: Any = getattr(request, "user", None)
    if user and not user.is_authenticated and (login := _login_url()):
        from django.contrib.auth.views import redirect_to_login

        return redirect_to_login(request.get_full_path(), login)
    role = user and (user.has_perm(PERMISSION) or (user.has_perm(VIEWER_PERMISSION) and "read"))
    if not role:
        raise PermissionDenied(
            f"The dashboard needs the permission {PERMISSION} or {VIEWER_PERMISSION}."
        )
    return _forward(request, page, {"REMOTE_USER": user.get_username(), _ROLE: role})


# A page must not hold SQLite's write lock, nor a large retry all its rows.
for _alias in connections:
    transaction.non_atomic_requests(_alias)(dashboard)


def _login_url() -> str | None:
    """Return the project's login page, or the admin's if LOGIN_URL was left to lead nowhere."""
    url = resolve_url(settings.LOGIN_URL)
    if url != "/accounts/login/" or is_valid_path(url):
        return url
    try:
        return reverse("admin:login")
    except NoReverseMatch:
        return None


def _forward(request: HttpRequest, page: str, visitor: dict[str, Any]) -> HttpResponse:
    from werkzeug.test import EnvironBuilder, run_wsgi_app

    host = request.get_host()  # Django checks it against ALLOWED_HOSTS.
    prefix = request.path.removesuffix(page).rstrip("/")
    environ = EnvironBuilder(
        base_url=f"{request.scheme}://{host}",
        method=request.method or "GET",
        headers=[*request.headers.items()],
        data=request.body,
    ).get_environ()
    environ |= {
        **visitor,
        "HTTP_HOST": host,
        "SCRIPT_NAME": _as_wsgi(prefix),
        "PATH_INFO": _as_wsgi(f"/{page}"),
        "QUERY_STRING": request.META.get("QUERY_STRING", ""),
    }
    body, status, headers = run_wsgi_app(_application(host), environ, buffered=True)
    response = HttpResponse(b"".join(body), status=int(status[:3]))
    for name, value in headers:
        if name.lower() == "set-cookie":
            response.cookies.load(value)
        else:
            response[name] = value
    return response


def _as_wsgi(text: str) -> str:
    return text.encode().decode("latin-1")


@lru_cache(maxsize=8)
def _application(host: str) -> Any:
    from queued.web import create_app

    return create_app(queued.django.queue, authorize=itemgetter(_ROLE), allowed_hosts=[host])
