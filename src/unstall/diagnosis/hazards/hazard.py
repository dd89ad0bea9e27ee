"""What a finder of hazards returns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from unstall.messages import Message


@dataclass(frozen=True)
class FoundHazard:
    cause: str
    title: Message
    evidence: Sequence[Message]
    fix: Message
    loader: str | None = None
    ranks: Sequence[int] = ()
