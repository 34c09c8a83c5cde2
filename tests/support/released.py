"""Installs an earlier release, or any other checkout, so that tests and benchmarks can run it.

Each gets a bare virtual environment that borrows the present one's dependencies. Workers are
started with their processor's Python, so they run the same code as it does.
"""

import compileall
import functools
import hashlib
import io
import os
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

# The commit of each release.
RELEASES = {"0.1.0": "661afd3", "0.2.0": "02d0dc4"}
REPOSITORY = Path(__file__).parents[2]
CACHE = REPOSITORY / ".release_cache"

# Asks a child process that is started as a worker is.
_LOCATE_PACKAGE = """
import subprocess, sys
subprocess.run([sys.executable, "-P", "-c", "import queued; print(queued.__file__)"], check=True)
"""


@dataclass(frozen=True)
class Installation:
    """A virtual environment with its own copy of the `queued` package."""

    folder: Path

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def queue(self) -> Path:
        return self.folder / "bin" / "queue"

    @property
    def package(self) -> Path:
        return self.folder / "code" / "queued"


@functools.cache
def released(number: str) -> Installation:
    """The release with this number, taken from this repository's history."""
    commit = RELEASES[number]
    return _install(commit, functools.partial(_extract_commit, commit))


def install_checkout(checkout: Path) -> Installation:
    """The `queued` package in that folder. It is linked, so later changes to it count."""
    package = checkout.resolve() / "queued"
    return _install(str(package), lambda target: target.symlink_to(package))


def _extract_commit(commit: str, package: Path) -> None:
    command = ["git", "archive", "--format=zip", f"{commit}:queued"]
    archive = subprocess.run(command, cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        raise RuntimeError(
            f"cannot read commit {commit}: {archive.stderr.decode().strip()}; "
            "in a shallow clone, run `git fetch --unshallow`"
        )
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(package)


def _install(source: str, place_package: Callable[[Path], None]) -> Installation:
    key = hashlib.sha256(f"{source} {sys.prefix} {sys.version}".encode()).hexdigest()[:12]
    installation = Installation(CACHE / key)
    CACHE.mkdir(exist_ok=True)
    with FileLock(CACHE / f"{key}.lock"):
        # The command is written last, so an interrupted installation is begun again.
        if not installation.queue.exists():
            _create_environment(installation)
            place_package(installation.package)
            _write_command(installation)
        compileall.compile_dir(installation.package, quiet=1)
    _check_runs_own_code(installation)
    return installation


def _create_environment(installation: Installation) -> None:
    venv.create(installation.folder, clear=True, symlinks=True)
    code = installation.package.parent
    code.mkdir()
    # The code goes ahead of PYTHONPATH, which may name this repository.
    lines = [f"import sys; sys.path.insert(0, {str(code)!r})", *site.getsitepackages()]
    libraries = sysconfig.get_path("purelib", "venv", {"base": str(installation.folder)})
    Path(libraries, "queued.pth").write_text("\n".join(lines) + "\n")


def _write_command(installation: Installation) -> None:
    draft = installation.queue.with_suffix(".draft")
    draft.write_text(
        f"#!{installation.python}\nfrom queued.cli import run\nraise SystemExit(run())\n"
    )
    draft.chmod(0o755)
    draft.rename(installation.queue)


def _check_runs_own_code(installation: Installation) -> None:
    found = subprocess.check_output(
        [installation.python, "-P", "-c", _LOCATE_PACKAGE],
        env=os.environ | {"PYTHONPATH": str(REPOSITORY)},
        text=True,
    )
    expected = installation.package / "__init__.py"
    assert Path(found.strip()) == expected, f"{installation.python} runs {found}, not {expected}"
