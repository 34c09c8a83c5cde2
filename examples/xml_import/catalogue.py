"""Import a supplier's folder of XML files into catalogue.db, with one child task per file."""

import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

from queued import Fail, Task, current_task, service

HERE = Path(__file__).parent


@service("catalogue.import")
class Import:
    def run(self, task: Task) -> None:
        # Work on a copy: the supplier may upload again before the last child has run.
        folder = HERE / "work" / f"import-{task.id}"
        task.update_meta("folder", str(folder))
        shutil.copytree(HERE / task.payload["feed"], folder, dirs_exist_ok=True)
        for file in sorted(folder.glob("*.[xX][mM][lL]")):
            task.add_child("catalogue.import_file", {"file": file.name}, max_executions=10)

    def child_tasks_completed(self, task: Task) -> dict:
        return {
            "products": sum(child.result for child in task.children("Complete")),
            "rejected": [child.payload["file"] for child in task.children("Error")],
        }

    def cleanup(self, task: Task) -> None:
        if folder := task.meta_data.get("folder"):
            shutil.rmtree(folder, ignore_errors=True)


@service("catalogue.import_file")
def import_file(payload: dict) -> int:
    file = Path(current_task().meta_data["folder"], payload["file"])
    try:
        items = ElementTree.parse(file).findall(".//{*}product")
        products = [read_product(item) for item in items]
    except (ElementTree.ParseError, FileNotFoundError, LookupError, ValueError) as error:
        # No further trial would fix these.
        raise Fail(f"{file.name}: {error}; fix the feed and import it again") from None
    save(products)
    return len(products)


def read_product(item: ElementTree.Element) -> tuple[str, str, int]:
    sku = item.get("sku", "").strip()
    name, price = (item.findtext(f"{{*}}{tag}", "").strip() for tag in ("name", "price"))
    if not (sku and name and re.fullmatch(r"\d+(\.\d\d?)?", price)):
        raise ValueError(f'product "{sku}" needs a sku, a name and a price such as 12.50')
    return sku, name, round(float(price) * 100)


def save(products: list[tuple[str, str, int]]) -> None:
    """Safe to repeat, because a task that is interrupted runs again."""
    with closing(sqlite3.connect(HERE / "catalogue.db")) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS products (sku TEXT PRIMARY KEY, name, cents)")
        database.executemany("INSERT OR REPLACE INTO products VALUES (?, ?, ?)", products)
