"""What queued creates is closed to other users, and the group's access follows the umask."""

import os
import stat

import pytest

from queued import Queue
from queued.store.backends.sqlite.lease_files import LeaseFiles


@pytest.fixture(params=[0o000, 0o002, 0o022, 0o077], ids=oct)
def umask(request):
    previous = os.umask(request.param)
    yield request.param
    os.umask(previous)


def assert_private(folder, umask, suffixes):
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()}

    assert stat.S_IMODE(folder.stat().st_mode) == 0o770 & ~umask
    assert modes == dict.fromkeys(modes, 0o660 & ~umask)
    assert sorted(os.path.splitext(name)[1] for name in modes) == suffixes


@pytest.mark.every_database
def test_state_dir_and_its_locks(project, umask):
    project.drain()
    project.run("lock", "nightly", "--", "true")

    assert_private(project.path / ".queued", umask, [".guard", ".lock", ".lock"])


def test_a_sqlite_file_and_those_beside_it(tmp_path, umask):
    file = tmp_path / "data" / "queue.db"
    with Queue(f"sqlite:///{file}") as queue:
        queue.add("echo")
        LeaseFiles(file).extend(1, 0)

        assert_private(file.parent, umask, [".db", ".db-lease-1", ".db-shm", ".db-wal"])


def test_what_exists_keeps_its_permissions(tmp_path):
    file = tmp_path / "queue.db"
    file.touch()
    file.chmod(0o666)
    tmp_path.chmod(0o755)

    with Queue(f"sqlite:///{file}") as queue:
        queue.add("echo")

    assert [stat.S_IMODE(each.stat().st_mode) for each in (tmp_path, file)] == [0o755, 0o666]
