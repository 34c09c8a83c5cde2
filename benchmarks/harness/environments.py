"""Virtual environments for the peers and the chart, each installed on first use."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness.processes import ROOT, STATE, BenchmarkError, run

FOLDER = Path(os.environ.get("BENCH_ENVIRONMENTS") or STATE / "environments").absolute()


def install(name: str, requirements: Sequence[str], minor: int = 11) -> Path:
    """Return the `bin` folder of a Python 3.`minor` or later that has these packages."""
    folder = FOLDER / name
    receipt, wanted = folder / "requirements.txt", "\n".join(requirements)
    if not (receipt.exists() and receipt.read_text() == wanted):
        print(f"Installing {name} in {folder}", file=sys.stderr)
        run([_find_python(name, minor), "-m", "venv", "--clear", folder])
        run([folder / "bin" / "python", "-m", "pip", "install", "--quiet", *requirements])
        receipt.write_text(wanted)
    return folder / "bin"


def _find_python(name: str, minor: int) -> str:
    named = [os.environ.get("BENCH_PYTHON", ""), str(ROOT / ".venv/django6/bin/python")]
    on_path = sorted({str(path) for f in os.get_exec_path() for path in Path(f).glob("python3.??")})
    test = f"import sys; sys.exit(sys.version_info < (3, {minor}))"
    for python in [sys.executable, *named, *on_path]:
        # A version manager's shim can be on the PATH and still refuse to run.
        if shutil.which(python) and not subprocess.call(
            [python, "-c", test], stderr=subprocess.DEVNULL
        ):
            return os.path.realpath(python)
    raise BenchmarkError(f"{name} needs Python 3.{minor} or later: name one in BENCH_PYTHON")
