"""Masks what looks like a credential, because recordings get shared."""

from __future__ import annotations

import re
from collections.abc import Sequence

MASK = "***"
_NAME = r"(?:password|passwd|secret|token|(?:api|access|private|secret)[-_]?key|credentials?|auth)"
_FLAG = re.compile(rf"--?[\w.-]*{_NAME}", re.IGNORECASE)
_IN_ARGUMENT = re.compile(rf"((?:{_NAME}|signature|\bsig)=|(?:^|\s)--?[\w.-]*{_NAME}\s+)[^\s&]+", re.IGNORECASE)
_IN_SOURCE = re.compile(rf"""({_NAME}["']?\s*[=:]\s*[rbf]?(["']))(?:(?!\2).)+""", re.IGNORECASE)
_IN_URL = re.compile(r"(://[^/\s:@]*:)[^/\s@]+(?=@)")


def mask_command(command: Sequence[str]) -> list[str]:
    return [
        MASK if _FLAG.fullmatch(previous) and not argument.startswith("-") else _mask(_IN_ARGUMENT, argument)
        for previous, argument in zip(["", *command], command, strict=False)
    ]


def mask_source(line: str) -> str:
    return _mask(_IN_SOURCE, line)


def _mask(pattern: re.Pattern[str], text: str) -> str:
    return _IN_URL.sub(rf"\1{MASK}", pattern.sub(rf"\1{MASK}", text))
