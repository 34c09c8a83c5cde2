"""examples/xml_import, run as docs/trees.md shows it."""

import inspect
import shutil
import sqlite3
from contextlib import closing

import pytest

from queued import Task
from tests.support import manual
from tests.support.project import REPOSITORY

EXAMPLE = REPOSITORY / "examples" / "xml_import"


@pytest.fixture
def example(project):
    leftovers = shutil.ignore_patterns(".queued", "catalogue.db", "work")
    shutil.copytree(EXAMPLE, project.path, ignore=leftovers, dirs_exist_ok=True)
    project.env["QUEUED_DATABASE_URL"] = project.database_url
    return project


def products(example):
    with closing(sqlite3.connect(example.path / "catalogue.db")) as catalogue:
        return catalogue.execute("SELECT * FROM products ORDER BY sku").fetchall()


@pytest.mark.any_database
def test_the_import_saves_the_good_files_reports_the_broken_one_and_tidies_up(example):
    for block in manual.blocks("trees.md", language="console"):
        manual.run_console(example, block)

    assert example.report("show", 1)["result"] == {"products": 5, "rejected": ["lighting.xml"]}
    assert products(example)[1:3] == [
        ("G-101", "Spade & fork set", 3900),
        ("K-200", "Cafetière", 2490),
    ]
    assert list((example.path / "work").iterdir()) == []


@pytest.mark.postgresql_only
def test_files_are_read_as_suppliers_save_them_or_rejected_with_the_cause(example):
    def feed(price, attributes=""):
        item = f'<product sku="A"><name> Café </name><price>{price}</price></product>'
        return f"<products{attributes}>\r\n{item}\r\n</products>"

    latin = '<?xml version="1.0" encoding="ISO-8859-1"?>'
    files = {
        "bom.XML": feed("1.5").encode("utf-8-sig"),
        "comma.xml": feed("1,500").encode(),
        "latin.xml": (latin + feed("1.50")).encode("latin-1"),
        "namespace.xml": feed("1.50", ' xmlns="urn:supplier"').encode("utf-16"),
    }
    (example.path / "odd").mkdir()
    for name, content in files.items():
        (example.path / "odd" / name).write_bytes(content)
    example.invoke("add", "catalogue.import", '{"feed": "odd"}', "--no-check")

    example.drain()

    assert example.report("show", 1)["result"] == {"products": 3, "rejected": ["comma.xml"]}
    assert products(example) == [("A", "Café", 150)]
    assert "a price such as 12.50" in example.report("show", 3)["error"]


def test_the_page_quotes_the_example_and_names_every_option_of_add_child():
    page = (REPOSITORY / "docs" / "trees.md").read_text()
    (row,) = (line for line in page.splitlines() if line.startswith("| `add_child"))
    options = list(inspect.signature(Task.add_child).parameters)[3:]

    assert manual.stale_excerpts("trees.md") == []
    assert [name for name in options if f"`{name}`" not in row] == []
