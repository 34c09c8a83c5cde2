"""Checks that many tests make."""


def assert_clear_message(done, *words):
    """The command printed no result, and an error that has these words and no traceback."""
    assert done.stdout == ""
    assert "Traceback" not in done.stderr
    for word in words:
        assert word in done.stderr
