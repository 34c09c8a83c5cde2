"""Decides who may see the dashboard and who may change tasks, and sets the security headers."""

import hmac
import inspect
import math
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address
from typing import Literal, NamedTuple
from urllib.parse import urlsplit
from wsgiref.types import WSGIEnvironment

from flask import Flask, Response, abort, g, make_response, redirect, request
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import TooManyRequests, Unauthorized
from werkzeug.local import LocalProxy

from queued.domain.audit import Author, local_user
from queued.errors import InvalidInput
from queued.formatting import counted, printable
from queued.payloads.values import MAX_NAME_LENGTH

Authorize = Callable[[WSGIEnvironment], bool | Literal["read"]]

PASSWORD_FILE = "web-password"

_TOKEN_COOKIE = "queued_csrf"
_KNOWN_COOKIE = "queued_known"
_SAFE_METHODS = {"GET", "HEAD", "OPTIONS"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

FREE_GUESSES = 5
LONGEST_WAIT = 30
_FORGOTTEN_AFTER = 600
_MOST_CLIENTS = 10_000


class Access:
    """Checks each request's host name, credentials and CSRF token.

    `link_token` is given when queued has made the password itself. It signs a browser in, and
    the metrics then need no password on loopback.
    """

    def __init__(
        self,
        password: str | None,
        authorize: Authorize | None = None,
        allowed_hosts: Iterable[str] = (),
        *,
        read_only: bool,
        link_token: str | None = None,
    ) -> None:
        if password == "":
            raise InvalidInput("the dashboard's password is empty; give one, or None")
        if not (authorize is None or callable(authorize)):
            raise InvalidInput("authorize must be a function of the WSGI environment, or None")
        names = [allowed_hosts] if isinstance(allowed_hosts, str) else allowed_hosts
        self._hosts = {_checked_host(name) for name in names}
        self._password = password
        self._authorize = authorize
        self._link_token = link_token
        self._is_configured = authorize is not None or (password is not None and not link_token)
        self._read_only = read_only
        self._throttle = Throttle()
        # A browser that has signed in gets this, so that another's guesses do not lock it out.
        self._known = secrets.token_urlsafe()
        if self._hosts and not self._is_configured:
            raise InvalidInput(
                "allowed_hosts opens the dashboard to other machines; give password or authorize"
            )

    def install(self, app: Flask) -> None:
        for check in self._check_host, self._follow_link, self._check_visitor, self._check_change:
            app.before_request(check)
        app.after_request(_add_headers)
        app.jinja_env.globals.update(
            csrf_token=_csrf_token, read_only=LocalProxy(self._is_read_only)
        )

    def _is_read_only(self) -> bool:
        return self._read_only or "is_viewer" in g

    def _check_host(self) -> None:
        """Refuse unknown host names.

        Another site could point its own name at this address (DNS rebinding), and read the pages.
        """
        name = _host_name(request.host)
        if is_loopback(name) or name in self._hosts or (_address(name) and self._is_configured):
            return
        abort(
            400,
            f'The dashboard does not answer to the host name "{name}". Add it with --allow-host, '
            "or with allowed_hosts where the dashboard is mounted.",
        )

    def _follow_link(self) -> Response | None:
        """Exchange the token of the sign-in link for a cookie, and drop it from the address."""
        if not (self._link_token and self._password and "token" in request.args):
            return None
        response = make_response(redirect(f"{request.script_root}/", 303))
        if _same(request.args["token"], self._link_token):
            set_cookie(response, *self._session_cookie(self._password))
        return response

    def _session_cookie(self, password: str) -> tuple[str, str]:
        """Return the name and value of the cookie that the link sets. Both outlast a restart.

        All ports of a host share cookies, so each password has its own name. A read-only
        dashboard's cookie does not open a writable one.
        """
        role = b"read" if self._read_only else b"write"
        digest = hmac.new(password.encode(), role, "sha256").hexdigest()
        return f"queued_session_{digest[:8]}", digest[8:]

    def _check_visitor(self) -> None:
        if request.endpoint in ("static", "monitoring.health"):
            return
        if request.endpoint == "monitoring.metrics" and not self._is_configured and _is_local():
            return
        if self._password is None and self._authorize is None:
            abort(
                403,
                "Access to this dashboard is not configured. Give create_app a password, or an "
                "authorize function that decides who gets in.",
            )
        if self._password is not None:
            self._check_password(self._password)
        if self._authorize is not None:
            is_allowed = self._authorize(request.environ)
            # A coroutine is true, whatever it would have returned.
            if inspect.iscoroutine(is_allowed):
                is_allowed.close()
                raise TypeError("authorize must return its answer; make it a plain function")
            if not is_allowed:
                abort(403, "You may not see this dashboard. Sign in to the application first.")
            if is_allowed == "read":
                g.is_viewer = True

    def _check_password(self, password: str) -> None:
        advice = "Sign in with any user name and the dashboard's password."
        if self._link_token:
            name, value = self._session_cookie(password)
            if _same(request.cookies.get(name, ""), value):
                return
            advice = (
                "Open the link that queue web printed when it last started. Or sign in with any "
                f"user name and the password in the file {PASSWORD_FILE}, in state_dir."
            )
        given = (request.authorization and request.authorization.password) or ""
        is_right = _same(given, password)
        if given and not _same(request.cookies.get(_KNOWN_COOKIE, ""), self._known):
            if wait := math.ceil(self._throttle.attempt(_client(), given, is_right=is_right)):
                message = f"Too many wrong passwords. Try again in {counted(wait, 'second')}."
                raise TooManyRequests(message, retry_after=wait)
            if is_right:
                g.known = self._known
        if not is_right:
            challenge = WWWAuthenticate("basic", {"realm": "queued"})
            raise Unauthorized(advice, www_authenticate=challenge)

    def _check_change(self) -> None:
        """Guard changes by their method, so that a new route needs no guard of its own."""
        is_change = request.method not in _SAFE_METHODS
        methods = (request.url_rule and request.url_rule.methods) or set()
        # A route that takes changes answers GET with the form for them.
        if self._is_read_only() and (is_change or methods - _SAFE_METHODS):
            if self._read_only:
                abort(403, "This dashboard is read-only. Use the queue command to change tasks.")
            abort(403, "You may look at this dashboard, but not change anything.")
        if not is_change:
            return
        # Check the origin as well as the token, because other ports and subdomains share cookies.
        if not self._is_same_origin():
            abort(
                403,
                "The form came from another site, so nothing was changed. If a proxy is in front "
                "of the dashboard, have it send X-Forwarded-Proto and the original Host.",
            )
        if not _same(request.form.get("csrf_token", ""), _csrf_token()):
            abort(
                403,
                "The form has expired or came from another site, so nothing was changed. "
                "Go back, reload the page and try again.",
            )

    def _is_same_origin(self) -> bool:
        """Tell whether the request comes from one of the dashboard's pages, or from no browser."""
        if site := request.headers.get("Sec-Fetch-Site"):
            return site == "same-origin"
        # Browsers omit that header over plain HTTP, except to loopback.
        if "Origin" not in request.headers:
            return True
        # Another site's page cannot add a forwarding header, so this check may believe them.
        hosts = [_forwarded("Host") or request.host]
        if is_loopback(_host_name(hosts[0])):
            # A proxy may have put its upstream's address in place of the public name.
            hosts += [name for name in self._hosts if not is_loopback(name)]
        origin = _origin(request.headers["Origin"])
        return origin is not None and origin in [_origin(f"{_scheme()}://{h}") for h in hosts]


def author() -> Author:
    """Name the visitor, with the reason that they have typed."""
    user = request.remote_user or (request.authorization and request.authorization.username)
    name = printable(user or "").strip()[:MAX_NAME_LENGTH]
    return {"by": name or local_user(), "reason": request.form.get("reason") or None}


def is_loopback(host: str) -> bool:
    address = _address(host)
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        address = address.ipv4_mapped
    return address.is_loopback if address else host.lower() == "localhost"


def set_cookie(response: Response, name: str, value: str, max_age: int | None = None) -> None:
    """Set a cookie that scripts cannot read, and that stays under the dashboard's prefix."""
    response.set_cookie(
        name,
        value,
        max_age,
        path=request.script_root or "/",
        secure=_scheme() == "https",
        httponly=True,
        samesite="Lax",
    )


def _forwarded(name: str) -> str:
    """Return what the outermost proxy put in an X-Forwarded header, or an empty string."""
    return request.headers.get(f"X-Forwarded-{name}", "").partition(",")[0].strip()


def _is_local() -> bool:
    """Tell whether the request comes from this machine, and no proxy says otherwise."""
    senders = [request.remote_addr or ""]
    for header in "X-Forwarded-For", "X-Real-IP":
        senders += request.headers.get(header, "").replace(",", " ").split()
    return "Forwarded" not in request.headers and all(map(is_loopback, senders))


def _scheme() -> str:
    return "https" if request.is_secure or _forwarded("Proto") == "https" else "http"


def _origin(url: str) -> tuple[str, str | None, int] | None:
    """Return a URL's scheme, host name and port, or None if it is malformed."""
    try:
        parts = urlsplit(url)
        return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return None


def _client() -> str:
    """Name the sender of the request. One IPv6 client has a whole network of addresses."""
    address = _address(request.remote_addr or "")
    if isinstance(address, IPv6Address) and not address.ipv4_mapped:
        return str(IPv6Network((int(address), 64), strict=False))
    return str(address)


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


def _host_name(text: str) -> str:
    """Return the host name in `name`, `name:port` or a whole URL."""
    try:
        return (urlsplit(text if "://" in text else f"//{text}").hostname or "").rstrip(".")
    except ValueError:
        return ""


def _checked_host(text: str) -> str:
    name = text if _address(text) else _host_name(text.strip())
    if not re.fullmatch(r"[\w:][\w.:-]*", name, re.ASCII):
        raise InvalidInput(
            f'"{text}" is not a host name; write each in full, as in ops.example.com'
        )
    return name


def _same(given: str, expected: str) -> bool:
    return secrets.compare_digest(*(text.encode(errors="replace") for text in (given, expected)))


def _csrf_token() -> str:
    """Return the visitor's CSRF token.

    It is kept in a cookie and repeated in each form, so several processes need no shared key.
    """
    token: str = request.cookies.get(_TOKEN_COOKIE) or g.setdefault(
        "new_csrf_token", secrets.token_urlsafe()
    )
    return token


def _add_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    if "known" in g:
        set_cookie(response, _KNOWN_COOKIE, g.known)
    if "new_csrf_token" in g:
        set_cookie(response, _TOKEN_COOKIE, g.new_csrf_token)
    return response


class _Failures(NamedTuple):
    """Counts one client's wrong passwords. `guess` is a hash of the latest, made `at`."""

    guesses: int
    guess: int
    at: float


class Throttle:
    """Makes a client wait after a few wrong passwords, twice as long after each further one."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._failures: dict[str, _Failures] = {}

    def attempt(self, client: str, guess: str, *, is_right: bool) -> float:
        """Note an attempt. Returns 0, or for how many more seconds the client gets no verdict."""
        with self._lock:
            now = self._clock()
            last = self._failures.get(client)
            count = last.guesses if last and now < last.at + _FORGOTTEN_AFTER else 0
            if last and count >= FREE_GUESSES:
                wait: float = min(2 ** min(count - FREE_GUESSES, 10), LONGEST_WAIT)
                if now < last.at + wait:
                    return last.at + wait - now
            # A program that repeats an outdated password is not guessing.
            if not is_right and not (last and last.guess == hash(guess)):
                self._failures.pop(client, None)
                self._failures[client] = _Failures(count + 1, hash(guess), now)
                if len(self._failures) > _MOST_CLIENTS:
                    del self._failures[next(iter(self._failures))]
            return 0
