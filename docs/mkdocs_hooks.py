"""Adapts the manual, whose links are written for the repository, to a site of its own."""

import re
from pathlib import Path

from mkdocs.structure.files import File

CHANGELOG = Path(__file__).parents[1] / "CHANGELOG.md"
CODE = re.compile(r"`[^`\n]+`")
LINK_OUT_OF_DOCS = re.compile(r"\[([^\]]+)\]\(\.\./([^)]+)\)")


def on_files(files, config):
    """Add the changelog as a page."""
    text = CHANGELOG.read_text(encoding="utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "changelog.md", content=text))
    return files


def on_page_markdown(markdown, **context):
    """Replace each link to another file of the repository with its path, as the site lacks it."""
    # In a table's code, GitHub needs a pipe escaped, and MkDocs would show the backslash.
    markdown = CODE.sub(lambda code: code[0].replace("\\|", "|"), markdown)
    markdown = markdown.replace("](../CHANGELOG.md)", "](changelog.md)")
    return LINK_OUT_OF_DOCS.sub(_name_the_path, markdown)


def _name_the_path(link):
    label, path = link.groups()
    return f"`{path}`" if label.strip("`") == path else f"{label} (`{path}`)"
