"""Returns the visitor to the page that they left for a confirmation, with a notice."""

import re
from urllib.parse import quote, unquote, urlencode

from flask import Response, after_this_request, make_response, redirect, request

from queued.web.access import set_cookie

_NOTICE_COOKIE = "queued_notice"
_NOTICE_BYTES = 700
_OWN_PAGE = re.compile(r"/([a-z]+(/\d+)?)?(\?[!-~]*)?", re.ASCII)


def here() -> str:
    """Return this page's address, without the prefix."""
    arguments = [each for each in request.args.items(multi=True) if each[0] != "ticked"]
    return f"{request.path}?{urlencode(arguments)}".rstrip("?")


def back() -> str:
    """Return the page that the visitor came from.

    It is never another site, whatever the link says.
    """
    page = request.args.get("back", "")
    return request.script_root + (page if _OWN_PAGE.fullmatch(page) else "/")


def back_with_ticks() -> str:
    """Return that page, with the boxes ticked again that the visitor had ticked."""
    page, ids = back(), request.args.getlist("id") if "selected" in request.args else []
    return (
        f"{page}{'&' if '?' in page else '?'}{urlencode({'ticked': ','.join(ids)})}"
        if ids
        else page
    )


def go_back(notice: str, *, is_warning: bool = False, to: str | None = None) -> Response:
    response = make_response(redirect(to or back(), 303))
    text = ("!" if is_warning else ".") + quote(_cut(notice), safe=" ")
    set_cookie(response, _NOTICE_COOKIE, text, max_age=600)
    return response


def take_notice() -> tuple[str, str] | None:
    """Return the tone and the notice of the last change, and clear it so that it is shown once."""
    if notice := request.cookies.get(_NOTICE_COOKIE):

        @after_this_request
        def forget(response: Response) -> Response:
            set_cookie(response, _NOTICE_COOKIE, "", max_age=0)
            return response

    return ("warn" if notice[0] == "!" else "good", unquote(notice[1:])) if notice else None


def _cut(notice: str) -> str:
    """Keep a notice within what a cookie and a proxy's header buffer hold."""
    start = notice.encode()[:_NOTICE_BYTES].decode(errors="ignore")
    return notice if start == notice else f"{start}…"


def keep_scheme(response: Response) -> Response:
    """Make a redirect relative, since behind a proxy we know neither the scheme nor the host."""
    if (response.location or "").startswith(request.host_url):
        response.location = "/" + response.location.removeprefix(request.host_url).lstrip("/\\")
    return response
