"""The queries in the table's page work on any payload that can be added."""

import re

import pytest

from tests.support.project import REPOSITORY


@pytest.mark.postgresql_only
def test_the_query_for_a_key_survives_what_postgresql_cannot_read(project, queue):
    page = (REPOSITORY / "docs/table.md").read_text()
    [query] = re.findall(r"SELECT id, regexp_replace\(.*?;", page, re.DOTALL)
    for note in "\0", "\\u0000", "\\\0", "\ud800", "\udc00x":
        queue.add("echo", {"note": note, "order": 7})
    project.sql(
        "INSERT INTO queue (model, payload) VALUES ('a', :p)", p=r'{"order":"\ud83d\ude00"}'
    )

    assert [order for _, order in sorted(project.sql(query))] == ["7"] * 5 + ["😀"]
