"""Certificates for a throwaway server, and for its clients."""

import subprocess
from pathlib import Path

from tests.support.programs import require_program


def make_certificates(folder: Path) -> None:
    """Write NAME.pem and NAME.key for the authorities "ca" and "other", and for those that "ca"
    signs: "client", and "server", which is valid for 127.0.0.1 alone."""
    signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
    for name, options in {
        "ca": "",
        "other": "",
        "client": signed,
        "server": f"{signed} -addext subjectAltName=IP:127.0.0.1",
    }.items():
        request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -keyout {name}.key"
        command = [require_program("openssl"), *f"{request} -out {name}.pem {options}".split()]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
