"""A directory for `Config.tls`, made with the `openssl` command as the manual does it."""

import subprocess
from pathlib import Path

_NEW_CERTIFICATE = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 30"
_OF_CA = "-subj /CN=CA -addext keyUsage=critical,keyCertSign -keyout ca.key -out ca.crt"
_OF_RANKS = (
    "-subj /CN=hcomm -CA ca.crt -CAkey ca.key -addext basicConstraints=critical,CA:FALSE "
    "-addext subjectAltName=DNS:hcomm -addext extendedKeyUsage=serverAuth,clientAuth -keyout tls.key -out tls.crt"
)


def make(directory: Path) -> Path:
    directory.mkdir()
    for options in (_OF_CA, _OF_RANKS):
        subprocess.run(f"{_NEW_CERTIFICATE} {options}".split(), cwd=directory, check=True, capture_output=True)
    return directory
