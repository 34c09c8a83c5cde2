"""examples/fastapi under uvicorn, with aiosqlite and asyncpg."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.programs import require_program


def test_an_order_gets_its_invoice_and_a_declined_one_leaves_no_task(example, serve):
    project = example("fastapi")
    api = serve("uvicorn", "--fd={fd}", "main:app")

    # First, so that the queue's first use is rolled back.
    declined = api.post("/orders", json={"email": "first@example.com", "total": "5000"})
    processor = project.start()
    placed = api.post("/orders", json={"email": "second@example.com", "total": "24.90"}).json()
    invoice = api.get(f"/invoices/{placed['task']}").json()

    assert declined.status_code == 402
    assert invoice == {"number": f"INV-{placed['order']}", "gross": "29.88"}
    assert [task["id"] for task in project.report("list")] == [placed["task"]]
    assert processor.logs("sending an invoice to second@example.com", id=placed["task"])

    misfit = project.invoke("add", "--no-check", "shop.invoice", '{"order": 7}').stdout.strip()
    assert api.get(f"/invoices/{misfit}").status_code == 502
    assert api.get("/invoices/999").status_code == 404


@pytest.mark.any_database
def test_an_export_is_followed_until_its_result_is_there(example, serve):
    project = example("fastapi")
    api = serve("uvicorn", "--fd={fd}", "main:app")
    project.start()
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=require_program("chromium")).new_page()
        page.goto(str(api.base_url))

        page.get_by_role("button").click()

        expect(page.locator("#log")).to_contain_text("exported January", timeout=30_000)
        with page.expect_download() as download:
            page.get_by_role("link").click()
        assert download.value.path().read_text().endswith("December,184")
        expect(page.locator("#log")).to_contain_text("exported December")
        assert page.locator("progress").evaluate("bar => bar.value") == 1
