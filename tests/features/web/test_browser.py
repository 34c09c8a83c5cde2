"""In Chromium, against `queue web` under a prefix and behind a password."""

import re
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.dashboard import MARKUP, add_failed, sign_in_link, start_web
from tests.support.programs import require_program
from tests.support.proxy import Proxy

pytestmark = pytest.mark.any_database

REFRESH = 60_000  # the longest pause between two refreshes, in milliseconds
OUTAGE = re.compile("DISCONNECTED|status of 503")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def url(module_project):
    env = {"QUEUED_WEB_PASSWORD": "sesame"}
    return start_web(module_project, "--prefix", "/queue", env=env)[1]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require_program("chromium"))


@pytest.fixture
def page(browser, url):
    """Fails the test if a page breaks its policy, throws, or asks for anything from elsewhere."""
    credentials = {"username": "me", "password": "sesame"}
    with browser.new_context(base_url=url, http_credentials=credentials) as context:
        page, faults = context.new_page(), []
        page.on("console", lambda line: OUTAGE.search(line.text) or faults.append(line.text))
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request))
        yield page
    assert faults == []


def tab_to(page, name):
    target = page.locator("a, button").filter(has_text=name).first
    for _ in range(60):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError(f"the keyboard does not reach {name}")


def test_the_printed_link_signs_in_and_leaves_no_token_behind(project, browser):
    task_id = add_failed(project)
    server, url = start_web(project, "--prefix", "/queue")
    with browser.new_context() as context:
        page, requests = context.new_page(), []
        page.on("request", lambda request: requests.append(request))

        page.goto(sign_in_link(server))

        assert page.url == url
        page.get_by_role("link", name="Errors", exact=True).click()
        page.get_by_role("link", name="Retry these").click()
        page.get_by_role("button", name="Retry 1 task").click()
        expect(page.get_by_role("status")).to_have_text("Retried 1 task.")
        history = context.new_cdp_session(page).send("Page.getNavigationHistory")["entries"]
        seen = [each["url"] for each in history]
        seen += [f"{each.url} {each.headers.get('referer')}" for each in requests[1:]]
        assert [each for each in seen if "token=" in each] == []
        assert page.evaluate("document.cookie") == ""
    assert project.queue.get(task_id).status == "Pending"


def test_over_plain_http_a_form_on_another_port_changes_nothing(project, browser):
    """The browser sends no Sec-Fetch-Site to a name that is not loopback, and shares cookies."""
    options, env = ["--allow-host", "ops.test"], {"QUEUED_WEB_PASSWORD": "sesame"}
    url = start_web(project, *options, env=env)[1].replace("127.0.0.1", "ops.test")
    neighbour = start_web(project, *options, env=env)[1].replace("127.0.0.1", "ops.test")
    launch = {"executable_path": require_program("chromium")}
    launch["args"] = ["--host-resolver-rules=MAP ops.test 127.0.0.1", "--no-proxy-server"]
    credentials = {"username": "me", "password": "sesame"}
    with browser.browser_type.launch(**launch) as resolving:
        page = resolving.new_page(http_credentials=credentials, bypass_csp=True)
        for origin, status, paused in (neighbour, 403, []), (url, 303, ["a"]):
            page.goto(f"{origin}pause?category=a")
            form = page.locator("form[method=post]")
            form.evaluate("(form, action) => form.action = action", f"{url}pause?category=a")

            with page.expect_response(lambda each: each.request.method == "POST") as answer:
                form.get_by_role("button").click()

            assert "sec-fetch-site" not in answer.value.request.all_headers()
            assert (answer.value.status, project.queue.paused()) == (status, paused)


def test_errors_are_retried_with_the_keyboard_alone(module_project, page, url):
    task_id = add_failed(module_project, "keyboard")
    page.goto("")

    for name in "Errors", "Retry these ValueError in keyboard", "Retry 1 task":
        tab_to(page, name)
        with page.expect_navigation():
            page.keyboard.press("Enter")

    expect(page.get_by_role("status")).to_have_text("Retried 1 task.")
    assert page.url == f"{url}errors"
    assert module_project.queue.get(task_id).status == "Pending"


def test_tasks_are_filtered_selected_and_cancelled(module_project, page):
    queue = module_project.queue
    ids = queue.add_many([{"model": "selected"}] * 3)
    page.goto("tasks")

    page.get_by_label("Service").fill(" selected ")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    page.get_by_label("Select every task").check()
    page.get_by_label(f"Select task {ids[1]}", exact=True).uncheck()
    page.get_by_role("button", name="Cancel selected").click()
    page.get_by_role("button", name="Cancel 2 tasks").click()

    expect(page.locator("tbody .badge")).to_have_text(["Cancelled", "Pending", "Cancelled"])


def test_a_page_refreshes_in_place_and_says_when_it_cannot(module_project, page):
    queue = module_project.queue
    task_id = queue.add("refreshed", run_category="refreshed")
    page.clock.install()
    page.goto(f"tasks/{task_id}")
    live, payload = page.locator("#live"), page.locator("#payload pre")
    payload.focus()

    queue.pause("refreshed")
    page.clock.fast_forward(REFRESH)
    expect(page.locator("#waiting")).to_contain_text("is paused")
    expect(payload).to_be_focused()

    page.context.set_offline(True)
    page.clock.fast_forward(REFRESH)
    expect(live).to_have_text("Out of date")

    page.context.set_offline(False)
    queue.cancel(task_id)
    page.clock.fast_forward(REFRESH)
    expect(page.locator("main .heading .badge").first).to_have_text("Cancelled")
    expect(live).to_be_hidden()


def test_the_overview_refreshes_unless_it_is_frozen(module_project, page):
    page.clock.install()
    page.goto("?category=late")
    fetches = []
    page.on("request", lambda request: request.resource_type == "fetch" and fetches.append(1))

    page.get_by_role("button", name="Live").click()
    page.clock.fast_forward(REFRESH)
    expect(page.locator("#stale")).to_contain_text("Refreshing is stopped")
    assert not fetches
    with page.expect_response("**/?category=late"):
        page.get_by_role("button", name="Frozen").click()


def test_pages_fit_a_phone_follow_the_theme_and_run_no_task_text(module_project, page):
    long = MARKUP.ljust(255, "W")
    task_id = add_failed(module_project, long, long, long, run_category=long, payload={"a": long})
    module_project.queue.pause(long, by=long, reason=long)
    module_project.sql(
        "INSERT INTO queue_trials (task_id, trial, step, ended, processor_id, error_type, error)"
        " SELECT id, 1, 'run', created, model, model, model FROM queue WHERE id = :id",
        id=task_id,
    )
    page.set_viewport_size({"width": 340, "height": 700})
    named = [f"{start}category={quote(long)}" for start in ("?", "tasks?", "resume?", "cancel?")]
    others = [f"tasks/{task_id}", "errors", "services", "schedules", f"retry?id={task_id}"]
    others += ["audit", "limits", f"category?name={quote(long)}"]

    for address in "", "tasks", *others, *named:
        page.goto(address)
        assert page.title().endswith("queued")
        assert page.evaluate("document.documentElement.scrollWidth") == 340, address

    for scheme, colour in ("light", "rgb(245, 246, 249)"), ("dark", "rgb(14, 16, 22)"):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)


def test_ticks_and_focus_follow_the_task_through_a_reload_and_back(module_project, page):
    queue = module_project.queue
    _, wanted, _ = queue.add_many([{"model": "ticked"}] * 3)
    page.goto("tasks?model=ticked")
    box = page.get_by_label(f"Select task {wanted}", exact=True)
    box.check()

    queue.add("ticked")
    page.reload()
    expect(box).to_be_focused()
    page.get_by_role("button", name="Cancel selected").click()
    expect(page.locator(".facts")).to_contain_text(f"#{wanted}")
    queue.add("ticked")
    page.go_back()

    expect(box).to_be_checked()
    expect(page.locator("tbody :checked")).to_have_count(1)


def test_focus_stays_with_its_row_when_a_refresh_moves_or_removes_it(module_project, page):
    task_id = add_failed(module_project, "focus-b")
    page.clock.install()
    page.goto("errors")
    button = page.get_by_role("link", name="Cancel ValueError in focus-b")
    button.focus()

    add_failed(module_project, "focus-a")
    page.clock.fast_forward(REFRESH)
    expect(page.locator("main")).to_contain_text("focus-a")
    expect(button).to_be_focused()

    add_failed(module_project, "focus-c")
    module_project.queue.cancel(task_id)
    page.clock.fast_forward(REFRESH)
    expect(button).to_have_count(0)
    expect(page.locator("main :focus")).to_have_count(0)


def test_a_selection_pauses_the_refresh_and_says_so(page):
    page.clock.install()
    page.goto("")

    page.locator("h1").select_text()
    page.clock.fast_forward(REFRESH)
    expect(page.locator("#live")).to_have_text("Paused")
    expect(page.locator("#stale")).to_contain_text("while text is selected. This page was read 6")

    page.evaluate("getSelection().removeAllRanges()")
    expect(page.locator("#live")).to_have_text("Live")
    expect(page.locator("#stale")).to_be_hidden()


def test_what_is_typed_goes_with_a_filter_and_with_a_pause(module_project, page):
    page.goto("tasks?limit=7")
    page.get_by_label("Error contains").fill("paper")
    page.get_by_role("link", name="Cancelled", exact=True).click()
    page.wait_for_url(re.compile("status=Cancelled"))
    with page.expect_navigation():
        page.get_by_role("button", name="Filter").click()
    assert all(part in page.url for part in ("limit=7", "error=paper", "status=Cancelled"))

    page.goto("")
    page.get_by_label("Category name").fill("typed:*")
    page.get_by_role("button", name="Pause these").click()
    page.get_by_role("button", name="Pause", exact=True).click()
    expect(page.get_by_role("status")).to_have_text("Paused typed:*.")
    assert module_project.queue.resume("typed:*") == ["typed:*"]


@pytest.mark.postgresql_only
def test_an_outage_shows_its_cause_and_the_age_and_ends_by_itself(project, browser):
    with Proxy(project.database_url) as proxy, browser.new_context() as context:
        project.configure(database_url=proxy.url)
        server, address = start_web(project)
        early, late = context.new_page(), context.new_page()
        early.goto(sign_in_link(server))

        proxy.stall()
        assert context.request.get(f"{address}healthz").status == 503
        expect(early.locator("#live")).to_have_text("Out of date")
        expect(early.locator("#stale")).to_contain_text(re.compile("database.*read .* seconds ago"))
        expect(early.get_by_text("Counted")).to_contain_text("UTC")
        proxy.heal()
        proxy.refuse()
        assert late.goto(f"{address}tasks").status == 503

        proxy.heal()
        expect(late.locator("h1")).to_have_text("Tasks")
        expect(early.locator("#live")).to_have_text("Live")
        expect(early.locator("#stale")).to_be_hidden()


def test_a_task_is_found_edited_and_retried_by_keyboard_on_a_phone(module_project, page, url):
    task_id = add_failed(module_project, "repair", payload={"order_id": 18423, "note": MARKUP})
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(url)
    page.get_by_label("Search by id").fill("order_id=18423")
    page.keyboard.press("Enter")
    page.get_by_role("link", name=f"#{task_id}", exact=True).press("Enter")
    page.get_by_role("link", name="Edit and retry").press("Enter")
    box = page.get_by_label("Payload, as JSON")
    box.fill(box.input_value().replace("order_id", "order"))
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    tab_to(page, "Save and retry")
    page.keyboard.press("Enter")
    expect(page.locator("#old-payloads")).to_contain_text("order_id")
    task = module_project.queue.get(task_id)
    assert (task.status, task.payload) == ("Pending", {"order": 18423, "note": MARKUP})


def test_nothing_moves_under_the_pointer(module_project, page):
    add_failed(module_project, "pointer-b")
    page.clock.install()
    page.goto("errors")
    button = page.get_by_role("link", name="Retry these ValueError in pointer-b")
    button.hover()
    place = button.bounding_box()

    add_failed(module_project, "pointer-a")
    page.clock.fast_forward(REFRESH)

    expect(page.locator("#stale")).to_contain_text("nothing moves under the pointer")
    assert button.bounding_box() == place
    page.mouse.move(1, 1)
    expect(page.locator("main")).to_contain_text("pointer-a")
    expect(page.locator("#live")).to_have_text("Live")


def test_a_page_whose_answer_is_late_says_so_within_ten_seconds_wherever_it_is_scrolled(page):
    page.set_viewport_size({"width": 900, "height": 300})
    page.clock.install()
    page.goto("")
    page.route("**/queue/", lambda route: None)
    page.evaluate("scrollTo(0, document.body.scrollHeight)")

    page.clock.run_for(10_000)

    assert page.locator("#live").inner_text() == "Out of date"
    expect(page.locator("#stale")).to_be_in_viewport()


def test_short_names_and_the_search_hint_are_whole(module_project, page):
    module_project.queue.schedule(
        "acct:101", "*/10 8-18 * * 1-5", "accounting.sync", run_category="acct:101"
    )
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto("schedules")

    for name in page.get_by_text("acct:101", exact=True).and_(page.locator(".whole")).all():
        assert name.evaluate("element => element.getClientRects().length") == 1
    box = page.get_by_label("Search by id")
    box.fill(box.get_attribute("placeholder"))
    assert box.evaluate("box => box.scrollWidth <= box.clientWidth")


def test_a_tasks_page_follows_its_log_as_text(project, browser):
    project.add_services(
        """
        from probes import pass_gate
        from queued import service

        @service("talk")
        def talk(payload):
            print("before")
            pass_gate()
            print(payload["text"])
        """
    )
    task_id = project.queue.add("talk", {"text": MARKUP})
    server, url = start_web(project)
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(sign_in_link(server))
        page.goto(f"{url}tasks/{task_id}")
        project.start()
        expect(page.locator("#log-lines")).to_contain_text("before")
        project.open_gate()

        expect(page.locator("#live")).to_be_hidden()
        expect(page.locator("#log-lines .line")).to_contain_text(["before", MARKUP])
        assert (page.locator("#log-lines .line").count(), page.title()[-6:]) == (2, "queued")
