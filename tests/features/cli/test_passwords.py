"""A URL that is typed in the wrong place is repeated without its password."""

import pytest

pytestmark = pytest.mark.any_database


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://u:s3cret@h/db",
        "mysql://me@corp:p@s3cret/@h:3306/db",
        "postgresql://h/db?password=s3cret",
        f"postgresql://u:{'s3cret' * 20}@h/db",
    ],
    ids=["plain", "not encoded", "as an option", "long"],
)
@pytest.mark.parametrize(
    ("before", "after", "exit_code"),
    [
        ([], [], 2),
        (["db"], [], 2),
        (["status"], [], 2),
        (["show"], [], 2),
        (["add", "echo"], [], 2),
        (["add", "echo", "--no-check", "--file"], [], 2),
        (["edit", "1", "--set"], [], 2),
        (["--config"], ["status"], 78),
    ],
    ids=lambda given: " ".join(given) if isinstance(given, list) else "",
)
def test_an_error_does_not_repeat_a_password(project, url, before, after, exit_code):
    result = project.invoke(*before, url, *after, exit_code=exit_code)

    assert "Error" in result.stderr
    assert "s3cret" not in result.output


def test_the_rest_of_the_url_is_shown(project):
    result = project.invoke("postgresql://u:s3cret@h:5432/db", exit_code=2)

    assert 'no command "postgresql://u:***@h:5432/db"' in result.stderr
