import pytest

from queued import InvalidInput
from queued.store.tasks.editing import checksum
from queued.web import create_app
from tests.support.dashboard import Visitor, add_failed

pytestmark = pytest.mark.any_database

PAGES = ["/", "/tasks", "/tasks/1", "/tasks/1/payload", "/errors", "/schedules", "/metrics"]
CHANGES = [
    "/retry?id=1",
    "/cancel?id=1",
    "/pause?category=a",
    "/resume?category=b",
    "/signal?signal=paid",
]
UNSAFE_METHODS = ["POST", "PUT", "PATCH", "DELETE"]
ELSEWHERE = {"REMOTE_ADDR": "192.0.2.7"}


@pytest.fixture
def unchanged(project, queue):
    """Something for each of CHANGES to change, and a check that none did."""
    add_failed(project)
    queue.pause("b")
    return lambda: (queue.get(1).status, queue.paused()) == ("Error", ["b"])


def codes(client, addresses, method="GET", **options):
    return {client.open(address, method=method, **options).status_code for address in addresses}


def with_a_new_route(app):
    """Add a route that has no guard of its own, and return the address of every route."""
    app.add_url_rule("/new", "new", lambda: "changed", methods=UNSAFE_METHODS)
    values = {"task_id": 1, "name": "payload", "filename": "base.css"}
    routes = app.url_map.bind("localhost")
    addresses = [
        routes.build(rule.endpoint, {name: values[name] for name in rule.arguments})
        for rule in app.url_map.iter_rules()
    ]
    assert {"/new", "/retry", "/tasks/1/edit"} < set(addresses)
    return [f"{address}?id=1&category=a" for address in addresses]


def edit_form(queue, **fields):
    return {"payload": '{"n": 2}', "checksum": checksum(queue.document(1, "payload")), **fields}


def test_only_known_host_names_are_answered(make_app, queue, unchanged):
    local = make_app(queue).test_client()
    unconfigured = create_app(queue).test_client()
    named = make_app(queue, authorize=bool, allowed_hosts=["https://Ops.example/"]).test_client()

    for host in "localhost", "LOCALHOST:8765", "127.0.0.1:8765", "[::1]:8765":
        assert codes(local, PAGES, headers={"Host": host}) == {200}
    for host in "ops.example", "localhost.ops.example", "127.0.0.1.example", "a b[":
        assert codes(local, [*PAGES, "/healthz"], headers={"Host": host}) == {400}
    assert codes(unconfigured, [*PAGES, "/healthz"], headers={"Host": "192.0.2.1"}) == {400}
    for host, code in ("ops.example:443", 200), ("192.0.2.1", 200), ("www.ops.example", 400):
        assert codes(named, PAGES, headers={"Host": host}) == {code}
    assert "--allow-host" in local.get("/", headers={"Host": "ops.example"}).text


@pytest.mark.every_database
def test_without_password_or_authorize_only_the_monitoring_routes_answer(queue, unchanged):
    app = create_app(queue)
    addresses, client = with_a_new_route(app), app.test_client()

    served = {each.partition("?")[0] for each in addresses if codes(client, [each]) != {403}}

    assert served == {"/healthz", "/metrics", "/static/base.css"}
    assert codes(client, served) == {200}
    assert "Give create_app a password, or an authorize function" in client.get("/").text
    assert codes(client, PAGES + CHANGES, environ_base=ELSEWHERE) == {403}
    for header in "X-Forwarded-For", "X-Real-IP", "Forwarded":
        assert codes(client, ["/metrics"], headers={header: "192.0.2.7"}) == {403}


def test_an_async_authorize_lets_nobody_in(make_app, queue, unchanged, caplog):
    async def refuse(environ):
        return False

    assert codes(make_app(queue, authorize=refuse).test_client(), PAGES) == {500}
    assert "make it a plain function" in caplog.text


def test_a_password_guards_all_but_the_health_check(make_app, queue, unchanged):
    client = make_app(queue, password="sésame").test_client()

    for auth in None, ("sésame", ""), ("me", "sesame"):
        assert codes(client, PAGES + CHANGES, auth=auth) == {401}
    assert client.get("/").headers["WWW-Authenticate"].startswith("Basic")
    assert codes(client, PAGES + CHANGES, auth=("me", "sésame"), environ_base=ELSEWHERE) == {200}
    assert client.get("/healthz", environ_base=ELSEWHERE).text == "ok\n"


def test_the_application_can_decide_who_gets_in(make_app, queue, unchanged):
    app = make_app(queue, authorize=lambda environ: environ.get("REMOTE_USER") == "staff")

    assert codes(app.test_client(), PAGES + CHANGES) == {403}
    assert codes(app.test_client(), PAGES, environ_base={"REMOTE_USER": "staff"}) == {200}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"password": ""}, "password is empty"),
        ({"authorize": False}, "must be a function"),
        ({"allowed_hosts": ["ops.example"]}, "give password or authorize"),
        ({"allowed_hosts": ["*"], "password": "x"}, "not a host name"),
    ],
)
def test_unsafe_options_are_refused(queue, options, message):
    with pytest.raises(InvalidInput, match=message):
        create_app(queue, **options)


def test_a_change_needs_a_post_with_the_token_from_our_own_page(visitor, unchanged):
    client = visitor.client
    assert codes(client, CHANGES, "POST", data={"csrf_token": ""}) == {403}
    token = {"csrf_token": visitor.open(CHANGES[0]).page.select_one("[name=csrf_token]")["value"]}

    assert codes(client, CHANGES) == {200}
    assert codes(client, CHANGES, "POST") == {403}
    assert codes(client, CHANGES, "POST", data={"csrf_token": "é"}) == {403}
    for site in "cross-site", "same-site":
        assert codes(client, CHANGES, "POST", data=token, headers={"Sec-Fetch-Site": site}) == {403}
    assert unchanged()
    assert codes(client, CHANGES, "POST", data=token) == {303}
    assert not unchanged()


def test_read_only_offers_no_change_and_accepts_none(make_app, queue, unchanged):
    visitor = Visitor(make_app(queue, read_only=True))
    visitor.client.set_cookie("queued_csrf", "token")

    assert codes(visitor.client, CHANGES, "POST", data={"csrf_token": "token"}) == {403}
    assert codes(visitor.client, [*CHANGES, "/tasks/1/edit"]) == {403}
    assert unchanged()
    for address in "/", "/tasks", "/tasks/1", "/errors":
        assert "Read-only" in visitor.open(address).text("header")
        assert not visitor.page.select("main a[href*='back='], main [type=checkbox]")


@pytest.mark.parametrize(
    ("read_only", "token", "headers"),
    [
        (True, "token", {}),
        (False, "", {}),
        (False, "token", {"Sec-Fetch-Site": "same-site"}),
        (False, "token", {"Origin": "http://localhost:8080"}),
    ],
)
def test_every_route_is_guarded(make_app, queue, unchanged, read_only, token, headers):
    app = make_app(queue, read_only=read_only)
    addresses, client = with_a_new_route(app), app.test_client()
    client.set_cookie("queued_csrf", "token")
    form = edit_form(queue, csrf_token=token)

    for method in UNSAFE_METHODS:
        assert codes(client, addresses, method, data=form, headers=headers) == {403}
    assert unchanged()


def test_safe_methods_change_nothing(make_app, queue, unchanged):
    app = make_app(queue)
    addresses, client = with_a_new_route(app), app.test_client()
    client.set_cookie("queued_csrf", "token")

    for method in "GET", "HEAD", "OPTIONS":
        found = codes(
            client, addresses + CHANGES, method, data=edit_form(queue, csrf_token="token")
        )
        assert 200 in found and max(found) < 500
    assert unchanged()


TLS = {"X-Forwarded-Proto": "https"}


@pytest.mark.parametrize(
    ("host", "origin", "headers", "code"),
    [
        ("ops.example:8765", "http://ops.example:8765", {}, 303),
        ("ops.example:80", "http://ops.example", {}, 303),
        ("[2001:db8::1]:8765", "http://[2001:db8::1]:8765", {}, 303),
        ("ops.example:8765", "http://ops.example:8080", {}, 403),
        ("ops.example:8765", "http://ops.example", {}, 403),
        ("ops.example:8765", "https://ops.example:8765", {}, 403),
        ("ops.example", "http://www.ops.example", {}, 403),
        ("127.0.0.1:8765", "http://127.0.0.1", {}, 403),
        ("ops.example", "null", {}, 403),
        ("ops.example", "", {}, 403),
        ("ops.example", "http://ops.example:port", {}, 403),
        # Behind a proxy that passes Host on, names it in another header, or drops it.
        ("ops.example:443", "https://ops.example", TLS, 303),
        ("ops.example", "http://ops.example", TLS, 403),
        ("127.0.0.1:8765", "http://ops.example:81", {"X-Forwarded-Host": "ops.example:81"}, 303),
        ("127.0.0.1:8765", "https://ops.example", TLS, 303),
        ("127.0.0.1:8765", "https://ops.example:8443", TLS, 403),
        ("127.0.0.1:8765", "https://other.example", TLS, 403),
        ("127.0.0.1:8765", "https://other.example", {"Sec-Fetch-Site": "same-origin"}, 303),
    ],
)
def test_the_origin_must_match_in_scheme_host_and_port(
    make_app, queue, host, origin, headers, code
):
    app = make_app(queue, authorize=bool, allowed_hosts=["ops.example", "127.0.0.1"])
    headers = {"Host": host, "Origin": origin, "Cookie": "queued_csrf=token", **headers}

    done = app.test_client(use_cookies=False).post(
        "/pause?category=a", data={"csrf_token": "token"}, headers=headers
    )

    assert (done.status_code, queue.paused()) == (code, ["a"] if code == 303 else [])


def test_every_answer_carries_the_content_security_policy(visitor, unchanged):
    for address in *PAGES, "/nowhere":
        headers = visitor.client.get(address).headers
        assert headers["Content-Security-Policy"].startswith("default-src 'none';")
        assert "unsafe" not in headers["Content-Security-Policy"]
        assert headers["X-Content-Type-Options"] == "nosniff"
        assert headers["Cache-Control"] == "no-store"


@pytest.mark.parametrize("back", ["//ops.example", "/\\ops.example", "https://ops.example", "/\n"])
def test_the_way_back_never_leaves_the_dashboard(visitor, back):
    visitor.client.set_cookie("queued_csrf", "token")
    query = {"category": "a", "back": back}

    done = visitor.client.post("/pause", query_string=query, data={"csrf_token": "token"})

    assert done.location == "/"
