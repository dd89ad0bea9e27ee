"""What to record, passed to every process of a job through its environment."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

RUN_VARIABLE = "UNSTALL_RUN"
OPTIONS_VARIABLE = "UNSTALL_OPTIONS"
BOOT_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


@dataclass(frozen=True)
class Options:
    folder: str
    steps: int | None = None
    seconds: float | None = None
    settings: list[str] = field(default_factory=list)
    force: bool = False

    @property
    def is_limited(self) -> bool:
        return bool(self.steps or self.seconds)

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """What to add to `environment` so that the Pythons started in it record."""
        inherited = [entry for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry != BOOT_FOLDER]
        return {
            RUN_VARIABLE: self.folder,
            OPTIONS_VARIABLE: json.dumps({name: value for name, value in vars(self).items() if name != "folder"}),
            "PYTHONPATH": os.pathsep.join([BOOT_FOLDER, *inherited] if inherited != [""] else [BOOT_FOLDER]),
        }

    @classmethod
    def from_variables(cls, environment: Mapping[str, str]) -> Options | None:
        folder = environment.get(RUN_VARIABLE)
        return cls(folder, **json.loads(environment.get(OPTIONS_VARIABLE, "{}"))) if folder else None
