"""What a batch holds, as recognised or as the user's `--describe` function tells."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from unstall.errors import UnstallError
from unstall.experiments.loader.messages import LoopBatch
from unstall.experiments.loader.prepare import manual
from unstall.experiments.loader.tokens import sequences_in
from unstall.masking import mask_message

_COUNTS = {"samples": "samples", "bytes": "nbytes", "tokens": "tokens", "padding": "padding"}
_KEYS = (*_COUNTS, "lengths", "tags")


def describe(batch: object, record: LoopBatch, function: Callable[[Any], Any] | None) -> None:
    told = {} if function is None else _ask(function, batch)
    if told.keys().isdisjoint({"tokens", "lengths"}):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # `input_ids` of a kind that we do not know
            record.lengths, record.padding = sequences_in(batch) or ([], None)
    for key, value in told.items():
        with _explaining(key, value):
            if key == "tags":
                manual().tag((), _tags(value))
            elif key == "lengths":
                record.lengths = list(map(_count, value.tolist() if hasattr(value, "tolist") else value))
            else:
                setattr(record, _COUNTS[key], _count(value))
    if record.tokens is None and (record.lengths or "lengths" in told):
        record.tokens = sum(record.lengths)


def _ask(function: Callable[[Any], Any], batch: object) -> dict[str, Any]:
    try:
        told = function(batch)
    except Exception as error:
        cause = f"{type(error).__name__}: {mask_message(str(error))}"
        raise UnstallError(f"The --describe function failed on a batch: {cause}") from error
    if told is not None and not (isinstance(told, Mapping) and set(told) <= set(_KEYS)):
        found = f"has {min(map(repr, set(told) - set(_KEYS)))}" if isinstance(told, Mapping) else "is not a dict"
        raise UnstallError(f"What the --describe function returned {found}: its keys may be {', '.join(_KEYS)}.")
    return {key: value for key, value in (told or {}).items() if value is not None}


@contextlib.contextmanager
def _explaining(key: str, value: object) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RuntimeError):
        kinds = {"tags": "a list of names or a dict of counts", "lengths": "a list of whole numbers"}
        wanted = kinds.get(key, "a whole number from 0 up")
        given = mask_message(repr(value))[:60]
        raise UnstallError(f"The --describe function gave {given} as {key}, which must be {wanted}.") from None


def _count(value: Any) -> int:
    if (count := operator.index(value)) < 0:
        raise ValueError(count)
    return count


def _tags(value: Mapping[Any, Any] | Iterable[Any]) -> dict[str, float]:
    if isinstance(value, Mapping):
        return {str(name): float(count) for name, count in value.items()}
    counts: dict[str, float] = {}
    for name in [value] if isinstance(value, str) else value.tolist() if hasattr(value, "tolist") else value:
        counts[str(name)] = counts.get(str(name), 0) + 1
    return counts
