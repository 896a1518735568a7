"""Where to find a simulated server."""

from pathlib import Path
from typing import NamedTuple

HISTORY_FILE = "history.bin"


class ServerAddress(NamedTuple):
    name: str
    url: str
    log_path: Path

    @classmethod
    def of(cls, name: str, port: int, directory: Path) -> "ServerAddress":
        return cls(name, f"http://127.0.0.1:{port}", log_path(directory, name))


def log_path(directory: Path, name: str) -> Path:
    return directory / f"{name}.log"
