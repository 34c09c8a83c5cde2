"""Programs that only some machines have."""

import os
import shutil
import sysconfig

import pytest

SCRIPTS = sysconfig.get_path("scripts")


def require_program(name, *folders):
    """The program's path, or skip the test. `folders` are searched before the usual places."""
    path = os.pathsep.join([*folders, SCRIPTS, *os.get_exec_path(), "/usr/sbin"])
    return shutil.which(name, path=path) or pytest.skip(f"{name} is not installed")
