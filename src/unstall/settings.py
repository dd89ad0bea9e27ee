"""Changes that need no edit, as users write them: `NAME=VALUE`, or `LOADER:NAME=VALUE` for one loader."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass

from unstall.errors import UnstallError

SMALLEST_COUNTS = {"num_workers": 0, "prefetch_factor": 1, "threads": 1}
LARGEST_COUNT = 4096
LOADER_NAMES = ("num_workers", "prefetch_factor", "persistent_workers", "in_order", "pin_memory")
# Of the whole job. Each can be switched only to this value.
_ONE_WAY = {
    **dict.fromkeys(("gc_freeze", "fused", "non_blocking", "tf32", "autocast", "compile"), True),
    "detect_anomaly": False,
}
NAMES = (*LOADER_NAMES, "threads", *_ONE_WAY)
_TRUTH = {"true": True, "1": True, "false": False, "0": False}
# What each is when there are no workers.
_WITHOUT_WORKERS = {"prefetch_factor": None, "persistent_workers": False, "in_order": True}


@dataclass(frozen=True)
class Setting:
    name: str
    value: int | bool
    loader: str | None = None

    def __str__(self) -> str:
        return f"{self.loader + ':' if self.loader else ''}{self.name}={self.value}"

    @property
    def is_for_loaders(self) -> bool:
        return self.name in LOADER_NAMES

    def is_for(self, dataset: str) -> bool:
        """`Reviews` names the loaders of `Reviews` and of `Subset(Reviews)`."""
        return self.is_for_loaders and (self.loader in (None, dataset) or self.loader in re.split(r"[()]", dataset))


def parse_settings(texts: Iterable[str]) -> list[Setting]:
    settings = [_parse(text) for text in texts]
    seen: dict[tuple[str | None, str], Setting] = {}
    for setting in settings:
        other = seen.setdefault((setting.loader, setting.name), setting)
        if other != setting:
            raise UnstallError(f"{other} and {setting} contradict each other: keep one.")
    for setting in settings:
        workers = seen.get((setting.loader, "num_workers")) or seen.get((None, "num_workers"))
        if workers is not None and workers.value == 0 and needs_workers(setting.name, setting.value):
            raise UnstallError(f"{setting} needs workers, and {workers} asks for none: drop one of them.")
    return settings


def settings_for(settings: Iterable[Setting], dataset: str) -> dict[str, int | bool]:
    """The values for one loader. Those that name it win over those for all."""
    ordered = sorted(settings, key=lambda setting: setting.loader is not None)
    values = {setting.name: setting.value for setting in ordered if setting.is_for(dataset)}
    if values.get("num_workers") == 0:
        return {name: value for name, value in values.items() if name not in _WITHOUT_WORKERS}
    return values


def needs_workers(name: str, value: int | bool) -> bool:
    return name in _WITHOUT_WORKERS and value != _WITHOUT_WORKERS[name]


def _parse(text: str) -> Setting:
    if not isinstance(text, str):
        raise UnstallError(f'A setting is text such as "num_workers=4", not {text!r}.')
    target, equals, value = (part.strip() for part in text.partition("="))
    loader, _, name = target.rpartition(":")
    if not equals:
        raise UnstallError(f"The setting {text!r} has no value: write NAME=VALUE, as in num_workers=4.")
    if name not in NAMES:
        close = difflib.get_close_matches(name, NAMES, n=1)
        advice = f"did you mean {close[0]}?" if close else f"use one of {', '.join(NAMES)}."
        raise UnstallError(f"{name!r} is not a setting that unstall can change: {advice}")
    if loader and name not in LOADER_NAMES:
        raise UnstallError(f"{name} is a setting of the whole job, and not of a loader: leave out `{loader}:`.")
    if name not in SMALLEST_COUNTS:
        if value.lower() not in _TRUTH:
            raise UnstallError(f"{name} must be True or False, not {value!r}.")
        if _ONE_WAY.get(name, _TRUTH[value.lower()]) != _TRUTH[value.lower()]:
            raise UnstallError(f"{name} can only be set to {_ONE_WAY[name]}.")
        return Setting(name, _TRUTH[value.lower()], loader or None)
    if not re.fullmatch(r"[0-9]{1,9}", value) or not SMALLEST_COUNTS[name] <= int(value) <= LARGEST_COUNT:
        raise UnstallError(
            f"{name} must be a whole number from {SMALLEST_COUNTS[name]} to {LARGEST_COUNT}, not {value!r}."
        )
    return Setting(name, int(value), loader or None)
