"""What differs between two runs of a job: settings, variables and further arguments."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from unstall.errors import UnstallError
from unstall.masking import mask_command
from unstall.settings import Setting, parse_settings

_NAMES_A_BOUNDARY = re.compile("eval|valid|epoch|save|checkpoint|ckpt|persist", re.IGNORECASE)


@dataclass(frozen=True)
class Change:
    settings: tuple[Setting, ...] = ()
    variables: tuple[tuple[str, str], ...] = ()
    arguments: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.settings or self.variables or self.arguments)

    def __str__(self) -> str:
        return " ".join(self.words) or "no change"

    @property
    def words(self) -> list[str]:
        return [*map(str, self.settings), *self.shown_variables, *filter(None, [self.shown_arguments])]

    @property
    def shown_variables(self) -> list[str]:
        return mask_command(["=".join(each) for each in self.variables])

    @property
    def shown_arguments(self) -> str:
        return shlex.join(mask_command(self.arguments))

    @property
    def is_about_boundaries(self) -> bool:
        """Whether its gain would show only at the end of an epoch, or in an evaluation."""
        names = [*(each.name for each in self.settings), *(name for name, _ in self.variables), *self.arguments]
        return any(map(_NAMES_A_BOUNDARY.search, names))

    def then(self, other: Change) -> Change:
        """Both, and `other` wins where they differ."""
        settings = {(each.loader, each.name): each for each in (*self.settings, *other.settings)}
        variables = dict(self.variables) | dict(other.variables)
        return Change(tuple(settings.values()), tuple(variables.items()), self.arguments + other.arguments)


def named_changes(settings: Sequence[str], variables: Sequence[str], arguments: Sequence[str]) -> list[Change]:
    """One for each of `arguments`, with all of the settings and variables."""
    shared = Change(tuple(parse_settings(settings)), tuple(dict(map(_parse_variable, variables)).items()))
    changes = [shared.then(Change(arguments=_parse_arguments(each))) for each in arguments] or [shared]
    return list(dict.fromkeys(filter(None, changes)))


def _parse_variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not re.fullmatch(r"[A-Za-z_]\w*", name):
        raise UnstallError(f"--env takes NAME=VALUE, as in OMP_NUM_THREADS=4, not {mask_command([text])[0]!r}.")
    return name, value


def _parse_arguments(text: str) -> tuple[str, ...]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UnstallError(f"--args is read as a shell would read it, and that failed: {error}.") from None
    if not words:
        raise UnstallError('--args is empty: give what to add to the command, as in --args="--batch-size 64".')
    return tuple(words)
