"""Reads a trace's JSON as a stream of events, so that the whole text is never in memory.

Each piece is cut after its last whole event and decoded at once. Only a piece that fails is read event by event,
which is where torch's invalid JSON is repaired.
"""

from __future__ import annotations

import codecs
import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from unstall.sources.traces.files import NotATrace

_LONGEST_HEADER, _LONGEST_EVENT = 32 << 20, 4 << 20
_ENDS_TRIED, _HEADER_KEYS_TRIED = 8, 64
_HEADER_KEY = re.compile(r'"(distributedInfo|deviceProperties|computeProperties|baseTimeNanoseconds)"\s*:\s*')
_EVENTS_BEGIN = re.compile(rb'\A\s*\[|"traceEvents"\s*:\s*\[')
_NEXT_EVENT = re.compile(rb'\}\s*,\s*(?=\{\s*"\w+"\s*:)')
_BETWEEN_EVENTS = re.compile(r"[\s,]*")
_EVENT_START = re.compile(r'\{\s*"(?:ph|cat|name|ts|pid|args)"\s*:')
_EVENT_END = re.compile(r'\}(?=\s*(?:,\s*\{\s*"\w+"\s*:|\]))')
# torch escapes nothing in a name, so that ends only where the next key begins.
_NAME = re.compile(r'"name":\s*"(.*?)"(?=,\s*"(?:pid|ph|cat|ts)":)', re.DOTALL)
_NUMERIC_ARGUMENT = re.compile(r'"(?:correlation|device|stream|bytes|rank)":\s*-?\d+')


class Arguments(msgspec.Struct, gc=False):
    correlation: int = -1
    stream: int | str = -1
    device: int | str = -1
    bytes: int = 0
    rank: int | str = -1  # added by tools that merge traces


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = 0
    dur: float = 0
    args: Arguments = msgspec.field(default_factory=Arguments)


_decode_all = msgspec.json.Decoder(list[Event], strict=False).decode
_decode_one = json.JSONDecoder(strict=False).raw_decode


class Parser:
    """Its attributes are complete once `batches` has run out."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.header: dict[str, Any] = {}
        self.unreadable = 0  # events
        self.is_cut = True

    def batches(self, pieces: Iterable[bytes]) -> Iterator[list[Event]]:
        pieces = iter(pieces)
        before, rest = _up_to_the_events(self.name, pieces)
        for piece in itertools.chain(pieces, [None]):
            events, rest = self._whole_events(rest + (piece or b""), is_last=piece is None)
            yield events
            if not self.is_cut:
                break
        after = bytearray(b"" if self.is_cut else rest)
        while len(after) < _LONGEST_HEADER and (piece := next(pieces, None)) is not None:
            after += piece
        self.header = _header((before + after).decode(errors="replace"))

    def _whole_events(self, text: bytes, *, is_last: bool) -> tuple[list[Event], bytes]:
        """And the text that is left over."""
        events: list[Event] = []
        if cut := _last_boundary(text):
            with contextlib.suppress(ValueError, RecursionError, msgspec.MsgspecError):
                events = _decode_all(b"".join((b"[", memoryview(text)[: cut.start() + 1], b"]")))
                text = text[cut.end() :]
        if events and not is_last:
            return events, text
        more, rest = self._one_by_one(text.decode(errors="surrogateescape"), is_last)
        return events + more, rest.encode(errors="surrogateescape")

    def _one_by_one(self, text: str, is_last: bool) -> tuple[list[Event], str]:
        events, at = list[Event](), 0
        while (at := _BETWEEN_EVENTS.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            if text[at] == "]":
                self.is_cut = False
                return events, text[at + 1 :]
            if found := _value_at(text, at):
                fields, at = found
                if event := _typed(fields):
                    events.append(event)
                elif not isinstance(fields, dict) or fields.get("ph") == "X":
                    self.unreadable += 1
            elif not is_last and len(text) - at < _LONGEST_EVENT:
                break  # the next piece may complete it
            else:
                following = _EVENT_START.search(text, at + 1)
                at = following.start() if following else len(text)
                self.unreadable += bool(following) or not is_last
        return events, text[at:]


def has_events(pieces: Iterable[bytes]) -> bool:
    """It reads no further than the first."""
    with contextlib.suppress(NotATrace):
        return bool(_up_to_the_events("", iter(pieces))[1])
    return False


def _up_to_the_events(name: str, pieces: Iterator[bytes]) -> tuple[bytes, bytes]:
    """The text before the list of events, and what has been read of that list."""
    text = b""
    for piece in pieces:
        text += piece
        if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise NotATrace(f"{name} is UTF-16 text: save it as UTF-8, as torch.profiler wrote it.")
        text = text.removeprefix(codecs.BOM_UTF8)
        if found := _EVENTS_BEGIN.search(text):
            return text[: found.start()], text[found.end() :]
        if len(text) > _LONGEST_HEADER:
            break
    if not text.strip():
        problem = "is empty, or cut before its first event"
    elif text.lstrip().startswith(b"{"):
        problem = "is JSON with no `traceEvents`, so it is no trace, or is cut before its first event"
    else:
        problem = "is neither JSON nor gzipped JSON"
    raise NotATrace(f"{name} {problem}: name a torch.profiler trace, or a folder that `unstall run` wrote.")


def _last_boundary(text: bytes) -> re.Match[bytes] | None:
    """It may be inside a name or the arguments, and then what comes before it does not decode."""
    for tail in (1 << 12, 1 << 17):
        if found := list(_NEXT_EVENT.finditer(text, max(0, len(text) - tail))):
            return found[-1]
    return None


def _value_at(text: str, at: int) -> tuple[object, int] | None:
    """And where it ends."""
    with contextlib.suppress(ValueError, RecursionError):
        value, after = _decode_one(text, at)
        if not isinstance(value, dict) or value.get("ph") != "X" or "ts" in value:  # else a brace in its name ended it
            return value, after
    for end in itertools.islice(_EVENT_END.finditer(text, at), _ENDS_TRIED):
        for repaired in _repairs(text[at : end.end()]):
            with contextlib.suppress(ValueError, RecursionError):
                return json.loads(repaired, strict=False), end.end()
    return None


def _repairs(event: str) -> Iterator[str]:
    if event.count('"ph":') > 1:  # it has run into the next one
        return
    yield (event := _NAME.sub(lambda found: f'"name": {json.dumps(found[1])}', event, count=1))
    fields, _, arguments = event.partition('"args":')
    if arguments[:-1].rstrip().endswith("}"):
        yield f'{fields}"args": {{{",".join(_NUMERIC_ARGUMENT.findall(arguments))}}}}}'


def _typed(fields: object) -> Event | None:
    """Arguments of an unexpected type are the user's own, and do not cost the event."""
    if not isinstance(fields, dict):
        return None
    if isinstance(name := fields.get("name"), str):
        fields["name"] = name.encode(errors="replace").decode()
    for arguments in (fields.get("args"), dict[str, int]()):
        with contextlib.suppress(ValueError, msgspec.MsgspecError):
            return msgspec.convert({**fields, "args": arguments}, Event, strict=False)
    return None


def _header(text: str) -> dict[str, Any]:
    """Each key is read by itself, since any other may be invalid or cut. They come before the events or after."""
    header: dict[str, Any] = {}
    for found in itertools.islice(_HEADER_KEY.finditer(text), _HEADER_KEYS_TRIED):
        with contextlib.suppress(ValueError, RecursionError):
            header.setdefault(found[1], _decode_one(text, found.end())[0])
    return header
