"""Decodes SGLang's records of single requests: in JSON, as Python's reprs, and from the export folder.

A record can hold a prompt and its output. Only the fields that are named here are read, and nothing is
evaluated.
"""

import re
from contextlib import suppress
from math import nan
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

EXPORT_START = '{"request_parameters": '
RECORD_START = re.compile(
    r'(?<=\] )(?:\{"timestamp": "[^"]*", "event": "request\.(?:received|finished)"|(?:Receive|Finish): obj=)'
    f"|{re.escape(EXPORT_START)}"
)

_Amount = Annotated[float, Meta(ge=0, lt=2**32)] | None
_STRING = r"""(?:'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")"""
_STRINGS, _ESCAPED = re.compile(_STRING), re.compile(r"""\\(['"\\])""")
# Every string is matched whole, so that nothing in a prompt is taken for a field.
_REPR = re.compile(
    rf"""(Receive|Finish): obj=\w+(\((?:[^'")]++|{_STRING}|\)(?!, (?:multimodal|headers|out)=|$))*+)\)"""
    rf"(?:, multimodal=\{{[^=]*\}})?(?:, headers=\{{((?:{_STRING}(?:: |, )?)*+)\}})?(?:, out=(\{{.*\}}))?"
)
_RID, _ROUTING_KEY = (
    re.compile(rf"""(?:[^'"=]++|{_STRING}|(?<![( ]{name})=)*+=({_STRING}|\[(?:{_STRING}(?:, )?)*+\])""")
    for name in ("rid", "routing_key")
)
_META_INFO = "'meta_info': {'id': "
_ITEM = re.compile(rf"'(\w++)': (?:\{{'type': '(\w++)'|(\d[\d.e+-]*+)|({_STRING}))?|{_STRING}")


class _Reason(Struct, gc=False):
    type: str = ""


class MetaInfo(Struct, gc=False):
    """What SGLang says of a request that has ended. Each release has some of these."""

    id: str
    finish_reason: _Reason | None = None
    prompt_tokens: _Amount = None
    cached_tokens: _Amount = None
    completion_tokens: _Amount = None
    num_retractions: _Amount = None
    total_retractions: _Amount = None
    dp_rank: _Amount = None
    e2e_latency: _Amount = None
    first_token_latency: _Amount = None
    request_received_ts: _Amount = None
    forward_entry_time: _Amount = None
    prefill_finished_time: _Amount = None
    prefill_finished_ts: _Amount = None
    queue_time: float | None = None

    @property
    def has_failed(self) -> bool:
        return self.finish_reason is not None and self.finish_reason.type == "abort"

    @property
    def hit_limit(self) -> float | None:
        return {"length": 1, "stop": 0}.get(self.finish_reason.type) if self.finish_reason else None

    @property
    def retractions(self) -> float | None:
        return self.total_retractions if self.num_retractions is None else self.num_retractions

    def times_s(self) -> tuple[float, float, float]:
        """How long it took until work began, until its first token, and until its end."""
        received = self.request_received_ts or nan
        prefilled = self.prefill_finished_time or self.prefill_finished_ts or nan
        queue_s, e2e_s = (self.forward_entry_time or nan) - received, self.e2e_latency or nan
        ttft_s = self.first_token_latency or prefilled - received
        if self.has_failed and not self.completion_tokens:
            ttft_s = nan  # What came first was the refusal.
        return (queue_s if 0 <= queue_s <= ttft_s else nan), (ttft_s if ttft_s >= 0 else nan), e2e_s

    def requeued_s(self, first_wait_s: float) -> float:
        """How long it waited after its retractions. `queue_time` is the sum of all its waits only from 1.0,
        which is also the first release to give `first_token_latency`.
        """
        if self.retractions == 0:
            return 0
        if not (self.retractions and self.first_token_latency and self.queue_time and first_wait_s >= 0):
            return nan
        return max(0, self.queue_time - first_wait_s) if self.queue_time <= (self.e2e_latency or 0) else nan


class _Input(Struct, gc=False):
    routing_key: str | list[str | None] | None = None


class _Output(Struct, gc=False):
    meta_info: MetaInfo


class RequestRecord(Struct, gc=False):
    """That a request, or a batch of them, has arrived; or, with `out`, that one has ended."""

    event: str
    rid: str | list[str]
    timestamp: str = ""
    headers: dict[str, str] = {}
    obj: _Input | None = None
    out: _Output | None = None

    @property
    def routing_key(self) -> str | None:
        key = self.obj.routing_key if self.obj else None
        return next(iter(key), None) if isinstance(key, list) else key


class _Parameters(Struct, gc=False):
    request_parameters: str


_decode_record = msgspec.json.Decoder(RequestRecord).decode
_decode_meta_info = msgspec.json.Decoder(MetaInfo).decode
_decode_parameters = msgspec.json.Decoder(_Parameters).decode
_decode_input = msgspec.json.Decoder(_Input).decode
_FAULTS = (msgspec.DecodeError, UnicodeError, RecursionError)
# Python writes these for a log probability or a time that is not a number, though JSON has no such words.
_NOT_JSON = re.compile(rb'("(?:[^"\\]++|\\.)*+")|-?Infinity|NaN')


def decode_record(text: str) -> RequestRecord | None:
    """The text begins where RECORD_START was found. Every decoder gives None for a damaged record."""
    if text.startswith(EXPORT_START):
        return decode_export(text.encode())
    return decode_json(text.encode()) if text.startswith("{") else _decode_repr(text)


def decode_json(text: bytes) -> RequestRecord | None:
    try:
        return _decode_record(text)
    except _FAULTS:
        with suppress(*_FAULTS):
            return _decode_record(_strict(text))
    return None


def decode_export(text: bytes) -> RequestRecord | None:
    try:
        meta_info = _decode_meta_info(text)
    except _FAULTS:
        try:
            meta_info = _decode_meta_info(text := _strict(text))
        except _FAULTS:
            return None
    sent = None
    if b'routing_key\\"' in text:
        with suppress(*_FAULTS):
            sent = _decode_input(_decode_parameters(text).request_parameters)
    return RequestRecord("request.finished", meta_info.id, obj=sent, out=_Output(meta_info))


def _decode_repr(text: str) -> RequestRecord | None:
    if not (found := _REPR.fullmatch(text)) or not (rid := _RID.match(found[2])):
        return None
    ids, pairs = _texts(rid[1]), _texts(found[3] or "")
    key = _ROUTING_KEY.match(found[2]) if "routing_key=None" not in text else None
    record = RequestRecord(
        "request.received",
        ids if rid[1].startswith("[") else ids[0],
        headers=dict(zip(pairs[::2], pairs[1::2], strict=False)),
        obj=_Input(next(iter(_texts(key[1])), None)) if key else None,
    )
    if found[1] == "Receive":
        return record
    # The output's text comes before the figures, so the last mention is the real one.
    _, mention, items = (found[4] or "").rpartition(_META_INFO)
    fields: dict[str, object] = {}
    for name, kind, number, _ in _ITEM.findall(items):
        if kind or number:
            fields.setdefault(name, {"type": kind} if kind else number)
    with suppress(msgspec.ValidationError, IndexError):
        meta_info = msgspec.convert(fields | {"id": ids[0]}, MetaInfo, strict=False)
        record.event, record.out = "request.finished", _Output(meta_info)
    return record if mention and record.out else None


def _texts(reprs: str) -> list[str]:
    """Other escapes than those of quotes are left as they are, since these only serve as names."""
    return [_ESCAPED.sub(r"\1", each[1:-1]) for each in _STRINGS.findall(reprs)]


def _strict(text: bytes) -> bytes:
    return _NOT_JSON.sub(lambda found: found[1] or b"null", text.decode(errors="replace").encode())
