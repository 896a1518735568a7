"""Decodes JSON from a server, and says in what way a body is wrong."""

from typing import Any

import msgspec
from msgspec.json import Decoder

from sglscope.common import limits
from sglscope.common.errors import DecodeError

MAX_CONTAINERS = 250_000
_ANY: Decoder[Any] = Decoder()


def decode_reply(body: bytes, decoder: Decoder[Any] = _ANY) -> Any:
    """Limits the number of objects as well as the size, since the 3 bytes of `{},` take 70 in memory."""
    if len(body) > MAX_CONTAINERS and body.count(b"{") + body.count(b"[") > MAX_CONTAINERS:
        raise DecodeError(f"over {MAX_CONTAINERS:,} objects and lists, which is the limit")
    return decode_json(body, decoder)


def decode_json(body: bytes, decoder: Decoder[Any] = _ANY) -> Any:
    """Errors never quote the body, which can hold keys."""
    try:
        value = decoder.decode(body)
    except RecursionError:
        raise DecodeError("JSON that is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        start = body[:256].lstrip()
        if not start:
            raise DecodeError("an empty body") from None
        if start.startswith(b"<"):
            raise DecodeError("an HTML page") from None
        raise DecodeError("truncated JSON" if "truncated" in str(error) else "malformed JSON") from None
    if value is None:
        raise DecodeError("`null`")
    return value


def short_text(value: object) -> str | None:
    return value[: limits.TEXT_CHARS] if isinstance(value, str) else None
