"""In Chromium, against `queue web` under a prefix and behind a password."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.dashboard import MARKUP, add_failed, start_web
from tests.support.programs import require_program

pytestmark = pytest.mark.any_database

REFRESH = 60_000  # the longest pause between two refreshes, in milliseconds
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
        page.on("console", lambda line: "DISCONNECTED" in line.text or faults.append(line.text))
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
    page.get_by_role("button", name="Frozen").click()
    assert not fetches
    with page.expect_response("**/?category=late"):
        page.clock.fast_forward(REFRESH)


def test_pages_fit_a_phone_follow_the_theme_and_run_no_task_text(module_project, page):
    long = MARKUP + "W" * 150
    task_id = add_failed(module_project, long, long, long, run_category=long, payload={"a": long})
    page.set_viewport_size({"width": 340, "height": 700})

    for address in "", "tasks", f"tasks/{task_id}", "errors", f"retry?id={task_id}":
        page.goto(address)
        assert page.title().endswith("queued")
        assert page.evaluate("document.documentElement.scrollWidth") == 340, address

    for scheme, colour in ("light", "rgb(245, 246, 249)"), ("dark", "rgb(14, 16, 22)"):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)
