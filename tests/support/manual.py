"""The code blocks of a page in docs/, so that tests can run them as written."""

import doctest
import re
import subprocess
from typing import NamedTuple

from tests.support.programs import SCRIPTS
from tests.support.project import REPOSITORY

_HEADING_OR_BLOCK = re.compile(r"^#+ ([^\n]+)$|^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_FILE_NAME = re.compile(r"(?:<\?php )?(?:#|//|--) ([\w/]+\.\w+)\n")


class Block(NamedTuple):
    heading: str
    language: str
    text: str

    @property
    def file(self):
        """The name in a first line such as `# shop.py`, if there is one."""
        named = _FILE_NAME.match(self.text)
        return named and named[1]


def blocks(page, heading=None, language=None):
    """The blocks of docs/`page` in order, or those under one heading, or in one language."""
    found, current = [], None
    for title, *block in _HEADING_OR_BLOCK.findall((REPOSITORY / "docs" / page).read_text()):
        if title:
            current = title
        elif heading in (None, current) and language in (None, block[0]):
            found.append(Block(current, *block))
    assert found, f"{page} has no such block: {heading=}, {language=}"
    return found


def save_files(project, page, heading=None):
    """Write the blocks that name a file. One that names it again is appended."""
    texts = {}
    for block in blocks(page, heading):
        if block.file:
            texts[block.file] = texts.get(block.file, "") + block.text
    for name, text in texts.items():
        project.write(name, text)


def run_console(project, block):
    """Run each `$ command`. Where output follows, stdout must match it; `...` matches anything."""
    env = project.env | {"PATH": f"{SCRIPTS}:{project.env['PATH']}"}
    for step in re.split(r"^\$ ", block.text, flags=re.MULTILINE)[1:]:
        command, _, shown = step.partition("\n")
        done = subprocess.run(
            command, shell=True, cwd=project.path, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        matches = not shown or doctest.OutputChecker().check_output(shown, done.stdout, flags)
        assert matches, f"{command} printed:\n{done.stdout}"


def stale_excerpts(page):
    """The blocks that name a file in examples/ but have a paragraph that the file has not."""
    excerpts = [block for block in blocks(page) if (block.file or "").startswith("examples/")]
    assert excerpts, f"{page} quotes no example"
    return [
        paragraph
        for block in excerpts
        for paragraph in block.text.partition("\n")[2].split("\n\n")
        if paragraph.strip() not in (REPOSITORY / block.file).read_text()
    ]
