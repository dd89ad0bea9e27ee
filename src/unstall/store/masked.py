"""Masks the text in a note. The writer does so before the disk, and the reader for what older releases wrote."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from unstall import masking
from unstall.store.notes import TAGS
from unstall.timeline.facts import Fact

# By a field's name. Text in any other field is masked as a name is.
_MASKS: dict[str, Callable[[str], str]] = {
    "source": masking.mask_source,
    "guard": masking.mask_guard,
    "message": masking.mask_message,
    "reason": masking.mask_message,
    "variables": masking.mask_text,
    "file": masking.mask_file,
    "files": masking.mask_file,
    "mount": masking.mask_file,
    "Layer.settings": masking.mask_message,
    # Records are matched by these, and none is free text.
    "host": str,
    "uuid": str,
    "Launch.settings": str,
}


def masked(note: Fact) -> Fact:
    changes = {}
    for name, mask in _text_fields(type(note)):  # type: ignore[arg-type]
        value = getattr(note, name)
        if (new := mask(value)) != value:
            changes[name] = new
    return dataclasses.replace(note, **changes) if changes else note  # type: ignore[type-var]


@functools.cache
def _text_fields(kind: Any) -> list[tuple[str, Callable[[Any], Any]]]:
    names = [field.name for field in dataclasses.fields(kind) if "str" in str(field.type)]
    return [(name, _mask_for(TAGS[kind], name)) for name in names]


def _mask_for(kind: str, field: str) -> Callable[[Any], Any]:
    if field == "command":
        return masking.mask_command
    return functools.partial(_throughout, _MASKS.get(f"{kind}.{field}") or _MASKS.get(field, masking.mask_name))


def _throughout(mask: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, list):
        return [_throughout(mask, item) for item in value]
    if isinstance(value, dict):
        return {key: _throughout(mask, item) for key, item in value.items()}
    return mask(value) if isinstance(value, str) else value
