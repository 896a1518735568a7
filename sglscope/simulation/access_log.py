"""A server's console output: uvicorn's access lines and SGLang's warnings."""

import time
from http import HTTPStatus
from pathlib import Path
from typing import TextIO


class AccessLog:
    """Writes nowhere until it is opened."""

    def __init__(self) -> None:
        self._file: TextIO | None = None

    def open(self, path: Path) -> None:
        self._file = path.open("a", buffering=1, encoding="utf-8")

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def access(self, unix_time: float, client: str, method: str, target: str, status: int) -> None:
        phrase = HTTPStatus(status).phrase
        self.say(unix_time, f'INFO:     {client} - "{method} {target} HTTP/1.1" {status} {phrase}')

    def deprecation(self, unix_time: float, route: str, replacement: str) -> None:
        self.say(
            unix_time,
            f"Endpoint '{route}' is deprecated and will be removed in a future version. "
            f"Please use '{replacement}' instead.",
        )

    def say(self, unix_time: float, message: str) -> None:
        if self._file:
            self._file.write(f"[{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(unix_time))}] {message}\n")
