"""Installed as a user would, with only its declared dependencies, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import venv

import pytest

from tests.support.programs import require_program
from tests.support.project import REPOSITORY

pytestmark = [pytest.mark.any_database, pytest.mark.timeout(600)]


def run(*command, cwd=None):
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # Compile each dependency only once.
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Shared, so that the dependencies are installed once."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    return folder


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    shutil.copytree(REPOSITORY / "queued", folder / "queued")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, folder)
    return folder


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)) for path in files if "__pycache__" not in path.parts}


def wheel(source):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ".", cwd=source)
    return next(source.glob("*.whl"))


def git_url(source):
    git = [require_program("git"), "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for args in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "Test"]):
        run(*git, *args, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_install_adds_and_runs_a_task(project, environment, source, package):
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin" / "python"]
    if (environment / "bin" / "queue").exists():
        run(*pip, "uninstall", "--yes", "queued")
    run(*pip, "install", "--no-compile", package(source))
    [installed] = environment.glob("lib/*/site-packages/queued")
    assert files_in(installed) == files_in(source / "queued") >= {"py.typed"}
    shutil.rmtree(source)

    def queue(*args):
        return run(environment / "bin" / "queue", "--config", project.config_file, *args, cwd="/")

    task_id = queue("add", "echo", '{"order": 7}').strip()
    queue("processor", "--action=run-queues", "--stop-when-empty")

    task = json.loads(queue("show", task_id, "--json"))
    assert (task["status"], task["result"]) == ("Complete", {"order": 7})
