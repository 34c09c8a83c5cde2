"""Gives the TLS options one meaning, whichever driver gets them and however they are spelled.

The drivers cannot be given them as they are. Each ignores some, lets one replace another, and takes
the text "false" for true.
"""

import os
import ssl
from collections.abc import Mapping
from enum import IntEnum
from pkgutil import resolve_name
from typing import Any

from queued.errors import ConfigError

# The flag by which a server's greeting offers TLS.
_OFFERS_TLS = 0x800
_FILES = ("ca", "capath", "cert", "key")
_PARAMETERS = (*_FILES, "cipher", "password")
_SWITCHES = ("", "mode", "disabled", "verify_cert", "verify_identity")
_SYNONYMS = {
    "key_password": "password",
    "verify_mode": "verify_cert",
    "check_hostname": "verify_identity",
    "verify_server_cert": "verify_identity",
}
_TRUTHS = {
    **dict.fromkeys(("1", "true", "yes", "on", "2", "required", "optional"), True),
    **dict.fromkeys(("0", "false", "no", "off", "none"), False),
}


class Mode(IntEnum):
    """Lists the values of `ssl_mode`, from the weakest to the strictest."""

    DISABLED = 0
    PREFERRED = 1
    REQUIRED = 2
    VERIFY_CA = 3
    VERIFY_IDENTITY = 4


def is_option(name: str) -> bool:
    return name.startswith(("ssl", "tls"))


def is_known(name: str) -> bool:
    return is_option(name) and _short_name(name) in (*_PARAMETERS, *_SWITCHES)


class Tls:
    """Reads the TLS options of a connection. It refuses any that it could not honour.

    `ssl` is a truth value, a mapping of the other options, or an SSLContext. A URL cannot hold one
    of those, so its `ssl_context` names a function that returns it.
    """

    def __init__(self, from_file: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        self._unread = _by_short_name(from_file) | _by_short_name(given)
        self._context: ssl.SSLContext | None = None
        if function := self._unread.pop("context", None):
            self._context = resolve_name(function)()
        elif isinstance(self._unread.get(""), ssl.SSLContext):
            self._context = self._unread.pop("")
        self._parameters = {name: self._text(name) for name in _PARAMETERS if name in self._unread}
        self._mode = self._read_mode()
        if unknown := ", ".join(map(_spelled, self._unread)):
            raise ConfigError(f"queued cannot apply the TLS option {unknown}; remove it")
        if self._context and self._mode >= Mode.VERIFY_CA:
            raise ConfigError(
                "other TLS options cannot change an SSLContext; give only one of them"
            )

    def for_pymysql(self) -> dict[str, Any]:
        if self._mode <= Mode.PREFERRED:
            return {"ssl_disabled": self._mode == Mode.DISABLED}
        return {"ssl": self._context or self._make_context()}

    def for_mysqlclient(self) -> dict[str, Any]:
        if self._context:
            raise ConfigError(
                'mysqlclient ignores an SSLContext; set "ssl" to {"ca": FILE} instead, '
                'and "ssl_mode" to "VERIFY_IDENTITY"'
            )
        if self._mode == Mode.PREFERRED:
            return {}
        return {"ssl_mode": self._mode.name} | (
            {"ssl": self._parameters} if self._parameters else {}
        )

    def check_files(self) -> None:
        """Raise an OSError that names a missing file, which the drivers' errors do not."""
        for name in self._parameters.keys() & _FILES:
            os.stat(self._parameters[name])

    def check_offered(self, connection: Any) -> None:
        """Close a connection whose driver went on without TLS because the server has none."""
        if self._mode >= Mode.REQUIRED and not connection.server_capabilities & _OFFERS_TLS:
            connection.close()
            raise ssl.SSLError(0, "SSL is required, but the server does not support it")

    def _read_mode(self) -> Mode:
        """Return the strictest mode that any option asks for."""
        named = self._named_mode()
        enabled, disabled = self._truth(""), self._truth("disabled")
        certificate, identity = self._truth("verify_cert"), self._truth("verify_identity")
        has_authority = bool(self._parameters.keys() & {"ca", "capath"})
        if has_authority and named is None and certificate is not False:
            # An authority is there to be checked, and so is the name, unless an option says no.
            certificate, identity = True, identity is not False
        asked = {
            Mode.VERIFY_IDENTITY: identity,
            Mode.VERIFY_CA: certificate,
            Mode.REQUIRED: enabled or self._parameters or self._context,
        }
        mode = max([named or Mode.PREFERRED, *(each for each in asked if asked[each])])
        if disabled or enabled is False or named == Mode.DISABLED:
            if mode > Mode.PREFERRED:
                raise ConfigError("one option turns TLS off and another asks for it; remove one")
            return Mode.DISABLED
        if certificate is False and mode == Mode.REQUIRED:
            self._parameters.pop("ca", None)
            self._parameters.pop("capath", None)
        return mode

    def _named_mode(self) -> Mode | None:
        if "mode" not in self._unread:
            return None
        try:
            return Mode[self._text("mode").upper()]
        except KeyError:
            raise ConfigError(f"ssl_mode must be one of {', '.join(Mode.__members__)}") from None

    def _truth(self, name: str) -> bool | None:
        if name not in self._unread:
            return None
        if (truth := _TRUTHS.get(str(self._unread.pop(name)).lower())) is None:
            raise ConfigError(f"the TLS option {_spelled(name)} must be true or false")
        return truth

    def _text(self, name: str) -> str:
        value = self._unread.pop(name)
        if not value or not isinstance(value, str | os.PathLike):
            raise ConfigError(f"the TLS option {_spelled(name)} needs exactly one value")
        return str(value)

    def _make_context(self) -> ssl.SSLContext:
        given = self._parameters
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = self._mode == Mode.VERIFY_IDENTITY
        if "ca" in given or "capath" in given:
            context.load_verify_locations(given.get("ca"), given.get("capath"))
        elif self._mode >= Mode.VERIFY_CA:
            context.load_default_certs()
        else:
            context.verify_mode = ssl.CERT_NONE
        if "cert" in given:
            # Without a password, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(given["cert"], given.get("key"), given.get("password", ""))
        if "cipher" in given:
            context.set_ciphers(given["cipher"])
        return context


def _by_short_name(options: Mapping[str, Any]) -> dict[str, Any]:
    """Name `ssl_ca`, `ssl-ca`, `sslca` and the key "ca" of `ssl` alike. The last one counts."""
    found: dict[str, Any] = {}
    for name, value in options.items():
        if isinstance(value, Mapping):
            found |= _by_short_name(value)
        elif value is not None:
            found[_short_name(name)] = value
    return found


def _short_name(name: str) -> str:
    short = name.replace("-", "_").removeprefix("ssl").lstrip("_")
    return _SYNONYMS.get(short, short)


def _spelled(short_name: str) -> str:
    return short_name if is_option(short_name) else f"ssl_{short_name}".rstrip("_")
