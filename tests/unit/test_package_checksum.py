"""The checksum by which a reload notices another version of queued."""

import shutil

import queued
from queued.processor.deploy.release import package_checksum


def test_a_change_in_any_folder_of_the_package_is_noticed(tmp_path, monkeypatch):
    installed = package_checksum()
    copy = shutil.copytree(queued.__path__[0], tmp_path / "queued")
    monkeypatch.setattr(queued, "__path__", [str(copy)])
    seen = {package_checksum()}
    assert seen == {installed}

    for file in copy.rglob("__init__.py"):
        file.write_text(f"{file.read_text()}# Another version.\n")
        checksum = package_checksum()
        assert checksum not in seen, file
        seen.add(checksum)
