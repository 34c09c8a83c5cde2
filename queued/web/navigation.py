"""Returns the visitor to the page that they left for a confirmation, with a notice."""

import re
from urllib.parse import urlencode

from flask import Response, after_this_request, make_response, redirect, request

from queued.web.access import set_cookie

_NOTICE_COOKIE = "queued_notice"
_OWN_PAGE = re.compile(r"/([a-z]+(/\d+)?)?(\?[!-~]*)?", re.ASCII)


def here() -> str:
    """Return this page's address, without the prefix."""
    return f"{request.path}?{urlencode(list(request.args.items(multi=True)))}".rstrip("?")


def back() -> str:
    """Return the page that the visitor came from.

    It is never another site, whatever the link says.
    """
    page = request.args.get("back", "")
    return request.script_root + (page if _OWN_PAGE.fullmatch(page) else "/")


def go_back(notice: str) -> Response:
    response = make_response(redirect(back(), 303))
    set_cookie(response, _NOTICE_COOKIE, notice[:200], max_age=600)
    return response


def take_notice() -> str | None:
    """Return the notice of the last change, and clear it so that it is shown once."""
    if notice := request.cookies.get(_NOTICE_COOKIE):

        @after_this_request
        def forget(response: Response) -> Response:
            set_cookie(response, _NOTICE_COOKIE, "", max_age=0)
            return response

    return notice
