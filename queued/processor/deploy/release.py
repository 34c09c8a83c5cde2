"""Finds the release folder that a link such as `current` leads to, and runs code from it.

A processor resolves the links once per reload. So a worker that is replaced between a switch and
the reload runs the same code as the others, and a reload that is refused changes nothing.
"""

import contextlib
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from queued.config.loading import current_folder, load_config
from queued.config.settings import Config
from queued.parsing.urls import resolve_url

_USUAL_LINK = "current"
# The environment variables that may list paths inside a release.
_PATH_VARIABLES = ("PATH", "PYTHONPATH", "VIRTUAL_ENV")


@dataclass(frozen=True)
class Release:
    """Holds where the links led at one moment, and the processor's paths as they were then."""

    # The symbolic links on the way to the processor's folders, each with its real target.
    targets: Mapping[Path, Path]
    working_folder: Path
    config_file: Path | None
    # What was given to --database-url.
    database_url: str | None
    # Reads the configuration, where `config_file` is a framework's settings and not TOML.
    reader: Callable[[], Config] | None = None

    @classmethod
    def enter_first(
        cls,
        config_file: Path | None,
        database_url: str | None,
        reader: Callable[[], Config] | None = None,
    ) -> Self:
        """Find the links that this process was started through, and stop depending on them."""
        folder = current_folder() or (config_file.parent if config_file else Path("/"))
        targets = {link: link.resolve() for link in _links(folder, config_file)}
        started = cls(targets, folder, config_file, database_url, reader)
        first = started.latest()
        first.enter(started)
        return first

    def latest(self) -> Self:
        """Return the release that the links lead to now."""
        # Unlike Path.resolve, realpath accepts a link that leads to itself.
        targets = {link: Path(os.path.realpath(link)) for link in self.targets}
        latest = replace(self, targets=targets)
        file = self.config_file and latest.counterpart(self.config_file, self)
        folder = latest.counterpart(self.working_folder, self)
        if file and not os.path.isdir(folder):
            folder = file.parent
        return replace(latest, working_folder=folder, config_file=file)

    def counterpart(self, path: str | Path, other: "Release") -> Path:
        """Return the place in this release of a path in another. One outside it stays as it is."""
        given = Path(path)
        roots = [
            (root, link)
            for link, target in other.targets.items()
            for root in (link, Path(os.path.realpath(link.parent), link.name), target)
        ]
        for root, link in sorted(roots, key=lambda pair: -len(pair[0].parts)):
            if given.is_relative_to(root):
                return self.targets[link] / given.relative_to(root)
        return given

    def has_been_replaced(self) -> bool:
        """Tell whether this release, which was entered, is deleted and there is another to run."""
        if current_folder() and all(map(os.path.exists, self.targets.values())):
            return False
        latest = self.latest()
        needed = latest.config_file or latest.working_folder, *latest.targets.values()
        return all(map(os.path.exists, needed))

    def load_config(self) -> Config:
        """Read the configuration. Its state's paths are real, so they outlive the release."""
        config = self.reader() if self.reader else load_config(self.config_file, self.database_url)
        state_dir = Path(os.path.realpath(config.state_path))
        url = resolve_url(config.url)
        return config.model_copy(update={"state_dir": state_dir, "database_url": url})

    def enter(self, left: "Release") -> None:
        """Make this process, and those that it starts, use this release instead of another."""

        def moved(path: str) -> str:
            return str(self.counterpart(path, left)) if os.path.isabs(path) else path

        with contextlib.suppress(OSError):  # It has been deleted, or this user cannot enter it.
            os.chdir(self.working_folder)
            os.environ["PWD"] = str(self.working_folder)
        for name in filter(os.environ.__contains__, _PATH_VARIABLES):
            os.environ[name] = os.pathsep.join(map(moved, os.environ[name].split(os.pathsep)))
        if not self.targets:
            return
        sys.executable = moved(sys.executable)
        # Some modules are imported late, when the old virtual environment may be gone.
        sys.path[:] = map(moved, sys.path)
        for module in list(sys.modules.values()):
            if isinstance(folders := getattr(module, "__dict__", {}).get("__path__"), list):
                folders[:] = map(moved, folders)

    @contextlib.contextmanager
    def entered(self, left: "Release") -> Iterator[None]:
        self.enter(left)
        try:
            yield
        finally:
            left.enter(self)


def package_checksum() -> int:
    """Return a checksum of the whole package, on which a processor and its workers must agree."""
    package = Path(sys.modules["queued"].__path__[0])
    checksum = 0
    for file in sorted(package.rglob("*.py")):
        with contextlib.suppress(OSError):
            checksum = zlib.crc32(file.read_bytes(), checksum)
    return checksum


def _links(working_folder: Path, config_file: Path | None) -> set[Path]:
    """Return the links to folders that this process was, or may have been, started through."""
    paths = [Path(sys.argv[0]).parent, Path(sys.prefix)]
    paths += map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    if config_file:
        paths.append(config_file.parent)
    # The system knows only the real working folder. A shell passes on the name that was typed.
    # systemd and supervisor do not, so the usual name is tried too.
    typed = Path(os.environ.get("PWD", "/"))
    if os.path.realpath(typed) == str(working_folder):
        paths.append(typed)
    for folder in working_folder.parents:
        if working_folder.is_relative_to(os.path.realpath(folder / _USUAL_LINK)):
            paths.append(folder / _USUAL_LINK)
    absolute = (working_folder / path for path in paths)
    links = {each for path in absolute for each in (path, *path.parents) if os.path.islink(each)}

    def named_through_another(link: Path) -> Path:
        """Name a link inside a release by a path that is still right after a switch."""
        outer = [other for other in links - {link} if link.is_relative_to(other.resolve())]
        if not outer:
            return link
        nearest = max(outer, key=lambda other: len(other.resolve().parts))
        return nearest / link.relative_to(nearest.resolve())

    return set(map(named_through_another, links))
