"""Virtual environments under `.bench/`, each installed on first use."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness.processes import STATE, run


def install(name: str, requirements: Sequence[str], python: str = sys.executable) -> Path:
    """The `bin` folder of an environment that has these packages."""
    folder = STATE / "environments" / name
    receipt, wanted = folder / "requirements.txt", "\n".join(requirements)
    if not (receipt.exists() and receipt.read_text() == wanted):
        print(f"Installing {name} in {folder}", file=sys.stderr)
        run([python, "-m", "venv", "--clear", folder])
        run([folder / "bin" / "python", "-m", "pip", "install", "--quiet", *requirements])
        receipt.write_text(wanted)
    return folder / "bin"


def find_python(name: str, minor: int) -> str | None:
    """A working Python 3.`minor` or later: the environment's own, ours, or one on the PATH."""
    on_path = sorted({str(path) for f in os.get_exec_path() for path in Path(f).glob("python3.??")})
    test = f"import sys; sys.exit(sys.version_info < (3, {minor}))"
    for python in [str(STATE / "environments" / name / "bin/python"), sys.executable, *on_path]:
        # A version manager's shim can be on the PATH and still refuse to run.
        if shutil.which(python) and not subprocess.call(
            [python, "-c", test], stderr=subprocess.DEVNULL
        ):
            return os.path.realpath(python)
    return None
