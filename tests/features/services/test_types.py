"""What type checkers make of an application's services and adds."""

import json
import re
import subprocess
import sys
from pathlib import Path

from tests.support.project import REPOSITORY

CALLS = Path(__file__).with_name("typed_calls.py")


def marked(*comments):
    return {n for n, line in enumerate(CALLS.read_text().split("\n"), 1) if line.endswith(comments)}


def check(*command):
    command = [sys.executable, "-m", *command, CALLS]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout


def test_mypy_rejects_the_wrong_calls_and_no_other(tmp_path):
    # Other packages are left unread: they would take most of the time.
    options = ["--strict", "--no-site-packages", "--follow-imports=silent", "--config-file="]

    report = check("mypy", *options, f"--cache-dir={tmp_path}")

    found = set(map(int, re.findall(r"\.py:(\d+): error", report)))
    assert found == marked("# wrong", "# only mypy sees this"), report


def test_pyright_rejects_the_wrong_calls_and_no_other():
    # With --outputjson, its launcher does not look for a newer version.
    report = check("pyright", "--outputjson", "--pythonpath", sys.executable)

    found = json.loads(report)["generalDiagnostics"]
    assert {each["range"]["start"]["line"] + 1 for each in found} == marked("# wrong"), report
