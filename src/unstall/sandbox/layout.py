"""Where writes go, passed to every process in the sandbox through its environment."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import NamedTuple

VARIABLE = "UNSTALL_SANDBOX"
BOOT_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
SYSTEM_FOLDERS = ("/dev", "/proc", "/sys")
SHARED_MEMORY = "/dev/shm"


class Layout(NamedTuple):
    """Paths are absolute, and hold no symbolic link."""

    scratch: str
    writable: list[str]
    started: float  # seconds since the epoch
    use_mounts: bool
    use_landlock: bool
    # The rest is known once the sandbox is entered.
    overlaid: tuple[str, ...] = ()
    in_user_namespace: bool = False

    @property
    def upper(self) -> str:
        """Holds what Python wrote outside the overlays, each file under its whole path."""
        return f"{self.scratch}/files"

    @property
    def journal(self) -> str:
        """Lists what Python removed or renamed outside the overlays."""
        return f"{self.scratch}/journal"

    def overlays(self, path: str) -> bool:
        return any(is_within(path, folder) for folder in self.overlaid)

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """What to add to `environment` so that the Pythons started in it are protected."""
        inherited = environment.get("PYTHONPATH")
        others = [entry for entry in inherited.split(os.pathsep) if entry != BOOT_FOLDER] if inherited else []
        return {VARIABLE: json.dumps(self._asdict()), "PYTHONPATH": os.pathsep.join([BOOT_FOLDER, *others])}

    @classmethod
    def from_environment(cls) -> Layout:
        return cls(**json.loads(os.environ[VARIABLE]))


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")
