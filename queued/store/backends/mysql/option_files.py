"""Reads the option file that `read_default_file` names.

The drivers read it too. But they do not tell which database it names, and PyMySQL ignores some of
its TLS options.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from queued.errors import ConfigError

_OPTION = re.compile(r"""(?:loose[-_])?([\w-]+)\s*(?:[=:]\s*(["']?)(.*?)\2)?(?:\s+#.*)?""")


def read(options: Mapping[str, Any]) -> dict[str, str]:
    """Return the client's options from the file that a connection's options name, if they do."""
    group = options.get("read_default_group")
    if not (file := options.get("read_default_file") or (group and "/etc/my.cnf")):
        return {}
    try:
        return dict(_options_in(Path(file).expanduser(), {"client", group}))
    except (OSError, UnicodeError, RecursionError) as error:
        if "read_default_file" not in options:
            return {}
        # A driver would go on without the file, and so without its TLS options.
        raise ConfigError(f"cannot read read_default_file: {error}") from None


def _options_in(file: Path, groups: Collection[object]) -> Iterator[tuple[str, str]]:
    group = ""
    for line in map(str.strip, file.read_text("utf-8").splitlines()):
        directive, _, path = line.partition(" ")
        if directive == "!include" and Path(path.strip()).exists():
            yield from _options_in(Path(path.strip()), groups)
        elif directive == "!includedir":
            for included in sorted(Path(path.strip()).glob("*.cnf")):
                yield from _options_in(included, groups)
        elif line.startswith("["):
            group = line[1:].partition("]")[0].strip()
        elif group in groups and (option := _OPTION.fullmatch(line)):
            yield option[1].lower().replace("-", "_"), "true" if option[3] is None else option[3]
