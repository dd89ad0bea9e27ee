"""Every sentence of the diagnosis: one template for each key of a message, in one table for each family.

A template is a format string over the message's values. Beyond Python's own, a field's format may be:

- a quantity, as in `{seconds:duration}`;
- a noun to count, as in `{batches:#batch/batches}`;
- one of the tables in `names.py`, as in `{kind:place}`;
- for a list, what goes between its items, as in `{parts:, }`.

A field that the message lacks is one of the `TERMS`, which frameworks have their own names for.
"""

from __future__ import annotations

import string
from collections.abc import Callable, Iterable
from typing import Any

from unstall import wording
from unstall.messages import Message
from unstall.results.wording import frameworks, hazards, job, loaders, loop, notes, traces
from unstall.results.wording.names import FRAMEWORK_TERMS, NAMES, TERMS
from unstall.settings import Setting

TEMPLATES = loaders.TEMPLATES | loop.TEMPLATES | frameworks.TEMPLATES | hazards.TEMPLATES | notes.TEMPLATES
TEMPLATES |= job.TEMPLATES | traces.TEMPLATES
_QUANTITIES: dict[str, Callable[[Any], str]] = {
    "duration": wording.duration,
    "ms": wording.milliseconds,
    "size": wording.size,
    "figure": wording.figure,
    "percent": wording.percent,
    "numbers": wording.listed,
    "ranks": wording.ranks_named,
}


def say(message: Message, in_terms_of: Iterable[str] = ()) -> str:
    terms = TERMS | {term: name for each in in_terms_of for term, name in FRAMEWORK_TERMS[each].items()}
    return _Formatter(terms).format_field(message, "")


def say_each(messages: Iterable[Message]) -> list[str]:
    """Each sentence once."""
    return list(dict.fromkeys(map(say, messages)))


class _Formatter(string.Formatter):
    def __init__(self, terms: dict[str, str]) -> None:
        self._terms = terms

    def format_field(self, value: Any, spec: str) -> str:
        if isinstance(value, Message):
            text = self.vformat(TEMPLATES[value.key], (), {**self._terms, **value.values})
            return f"{text.rstrip('.')}." if spec == "sentence" else text
        if isinstance(value, Setting):
            return f"{self._terms.get(value.name, value.name)}={value.value}"
        if spec in _QUANTITIES:
            return _QUANTITIES[spec](value)
        if spec in NAMES:
            names = value if isinstance(value, list) else [value]
            return ", ".join(
                NAMES[spec][name].format_map(self._terms) if name in NAMES[spec] else name for name in names
            )
        if spec.startswith("#"):
            return wording.counted(value, *spec[1:].split("/"))
        if isinstance(value, list | tuple):
            return spec.join(self.format_field(each, "," if isinstance(each, int) else "") for each in value)
        return format(value, spec)
