"""What newcomers type, and the remedy that they are given."""

import pytest

from tests.support.waiting import wait_until

pytestmark = pytest.mark.any_database


@pytest.mark.parametrize(
    ("args", "exit_code", "remedy"),
    [
        (["worker"], 2, '"processor"'),
        (["help"], 2, '"--help"'),
        (["add", "echo", "queued.toml"], 2, "--file"),
        (["add", "echo", "--at", "10m"], 2, "use --delay"),
        (["add", "echo", "--deadline", "1h"], 2, "use --timeout"),
        (["lock", "job", "ls", "-l"], 2, "Put -- before"),
        (["lock", "job", "--", "ls -l"], 127, "sh -c"),
    ],
)
def test_a_usage_error_is_answered_with_what_was_meant(project, args, exit_code, remedy):
    assert remedy in project.invoke(*args, exit_code=exit_code).stderr


def test_waiting_with_no_processor_says_so(project):
    adding = project.spawn("add", "echo", "--no-check", "--wait")

    wait_until(lambda: "start `queue processor`" in adding.stderr, "the remark")
