"""What a fetch's time goes to inside libraries: the decoder, each transform, or the function that a dataset calls."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import PurePath

from unstall.analysis.stacks.profile import Profile
from unstall.timeline.stacks import Line, Stack

_LOADER_FILES = re.compile(r"torch/utils/data/(_utils/(fetch|worker)|dataloader|dataset)\.py$")
# Classes that only call other transforms, or that the transforms derive from.
_CONTAINERS = re.compile(r"Compose|Sequential|^(Module|OneOf|SomeOf|Random(Apply|Choice|Order))$|Transform$")
_PACKAGE = re.compile(r"(?:site|dist)-packages/(\w+)")


@dataclass(frozen=True)
class Part:
    name: str  # a class, a function, or the file and line of the user's own code
    package: str | None  # None for the user's own code
    is_decoder: bool = False


def parts_of(profile: Profile) -> list[tuple[Part, float]]:
    """With each one's share, the largest first. The loader's own time is in none."""
    seconds: defaultdict[Part, float] = defaultdict(float)
    for stack, states in profile.seconds.items():
        if part := _part_of(stack):
            seconds[part] += sum(states)
    total = max(profile.total, 1e-12)
    return sorted(((part, each / total) for part, each in seconds.items()), key=lambda pair: -pair[1])


def only_hands_over(stack: Stack) -> bool:
    """No line of the user's is inside the fetch, as with a stock dataset."""
    inside = _inside_library(stack)
    return len(inside) == len(stack) or not stack[len(inside)].is_users


def _part_of(stack: Stack) -> Part | None:
    inside = _inside_library(stack)[::-1]
    for line in inside:
        # Pillow decodes when the pixels are first needed, which may be inside a transform.
        if line.function == "load" and PurePath(line.file).parts[-2:] == ("PIL", "ImageFile.py"):
            return Part(line.function, "PIL", is_decoder=True)
    for line in inside:
        if line.owner and not _CONTAINERS.search(line.owner):
            return Part(line.owner, _package_of(line))
    for line in inside:
        if not line.owner and line.function[:1] not in "_<":
            return Part(line.function, _package_of(line))
    own = None if only_hands_over(stack) else stack[len(inside)]
    return Part(f"{PurePath(own.file).name}:{own.line}", None) if own else None


def _inside_library(stack: Stack) -> Stack:
    """The lines beneath the user's code and the DataLoader's."""
    return tuple(
        itertools.takewhile(
            lambda line: not line.is_users and not _LOADER_FILES.search(PurePath(line.file).as_posix()), stack
        )
    )


def _package_of(line: Line) -> str:
    found = _PACKAGE.search(PurePath(line.file).as_posix())
    return found[1] if found else PurePath(line.file).name
