"""Results as JSON. What is unknown is null."""

from __future__ import annotations

import dataclasses
import enum
import json
import math
from typing import Any

SCHEMA = 1


def to_dict(result: object) -> dict[str, Any]:
    return {"schema": SCHEMA, **_plain(result)}


def to_json(result: object) -> str:
    return json.dumps(to_dict(result), indent=2, allow_nan=False)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.value
    if hasattr(value, "item"):  # a numpy scalar
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value
