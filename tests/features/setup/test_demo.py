import shutil
import sqlite3
import sys
from contextlib import closing

from tests.support.programs import require_program
from tests.support.project import REPOSITORY, Project


def test_make_demo_ships_every_order_and_retries_one_label(tmp_path):
    shop = tmp_path / "examples" / "shop"
    shutil.copytree(REPOSITORY / "examples" / "shop", shop, ignore=lambda *_: [".queued"])
    for makefile in [REPOSITORY / "Makefile", *REPOSITORY.glob("*.mk")]:
        shutil.copy(makefile, tmp_path)
    (tmp_path / ".venv").symlink_to(sys.prefix)

    with Project(tmp_path) as project:
        make = project.spawn("--old-file=.venv/installed", "demo", program=require_program("make"))
        assert make.wait() == 0, make.stderr

    with closing(sqlite3.connect(shop / ".queued" / "queue.db")) as database:
        tasks = database.execute("SELECT status, number_of_trials FROM queue").fetchall()
    assert sorted(tasks) == [("Complete", 1)] * 8 + [("Complete", 2)]
    assert [line["model"] for line in make.logs("task failed")] == ["shop.label"]
    assert "Complete" in make.stdout
