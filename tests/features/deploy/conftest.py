import getpass

import pytest

from tests.support.project import QUEUE, REPOSITORY


@pytest.fixture
def deployed(project):
    """Gives the text of a file in deploy/, with the project's folder and the current user."""
    command = project.path / ".venv" / "bin" / "queue"
    command.parent.mkdir(parents=True)
    command.symlink_to(QUEUE)

    def read(name):
        text = (REPOSITORY / "deploy" / name).read_text()
        for folder in ("/srv/shop", "/home/shop", "/var/log/supervisor"):
            text = text.replace(folder, str(project.path))
        return text.replace("ser=shop", f"ser={getpass.getuser()}")

    return read
