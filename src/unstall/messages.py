"""What is to be said, as data. `unstall.results.wording` has the sentence for each key."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Message:
    key: str
    values: Mapping[str, Any]  # raw figures, names, other messages, and lists of these


def message(key: str, /, **values: Any) -> Message:
    return Message(key, values)
