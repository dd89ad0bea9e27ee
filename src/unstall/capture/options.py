"""What to record, passed to every process of a job through its environment."""

from __future__ import annotations

import json
import os
import signal
from collections.abc import Mapping
from dataclasses import dataclass, field

from unstall.errors import UnstallError
from unstall.store.cap import DEFAULT_CAP, MB, SMALLEST_CAP
from unstall.store.format import MAX_FILE

NAMED_PROBES = ("embedding", "blocks", "head")
RUN_VARIABLE = "UNSTALL_RUN"
OPTIONS_VARIABLE = "UNSTALL_OPTIONS"
STOP_VARIABLE = "UNSTALL_STOP_SIGNAL"
# Under a limit, it tells a Python around the ranks to flush its files and exit. Programs rarely use this one.
STOP_SIGNAL = signal.SIGRTMAX - 3 if hasattr(signal, "SIGRTMAX") else None
BOOT_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


@dataclass(frozen=True)
class Options:
    folder: str
    steps: int | None = None
    seconds: float | None = None
    settings: list[str] = field(default_factory=list)
    force: bool = False
    hang_after: float | None = None  # seconds
    launcher: str | None = None  # HOST:PID of `unstall run`, which watches for hangs and ends the job
    no_model: bool = False  # each next() call is a step, even if the script has made an optimizer
    memory: bool = False  # at every step
    trace: bool = False
    # In steps, and then in cycles of those three. By default a trace fits in a ten-step run.
    trace_wait: int = 2
    trace_warmup: int = 2
    trace_active: int = 5
    trace_repeat: int = 1
    layers: bool = False
    layers_every: int | None = None  # steps; by default, ever more rarely
    depth: int | None = None
    leaves: list[str] = field(default_factory=list)  # classes that are one layer
    probes: dict[str, str] = field(default_factory=dict)  # to a module's name
    max_disk: int = DEFAULT_CAP  # bytes for each host
    more_hooks: list[str] = field(default_factory=list)  # modules with an `install`, for an experiment's own needs

    def __post_init__(self) -> None:
        least = {
            "trace_wait": 0,
            "trace_warmup": 0,
            "trace_active": 1,
            "trace_repeat": 1,
            "layers_every": 1,
            "depth": 0,
        }
        for name, smallest in least.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and value >= smallest):
                raise UnstallError(
                    f"--{name.replace('_', '-')} must be a whole number from {smallest} up, not {value}."
                )
        if not isinstance(self.max_disk, int) or not SMALLEST_CAP <= self.max_disk <= MAX_FILE:
            limits = f"{SMALLEST_CAP // MB} MB to {MAX_FILE // 10**9} GB"
            raise UnstallError(f"--max-disk must be from {limits}, not {self.max_disk} bytes.")
        for name, module in self.probes.items():
            if name not in NAMED_PROBES or not module:
                raise UnstallError(f"--probe takes PART=MODULE, where PART is {', '.join(NAMED_PROBES)}; not {name!r}.")

    @property
    def profiles_layers(self) -> bool:
        return bool(self.layers or self.layers_every or self.leaves or self.probes) or self.depth is not None

    @property
    def is_limited(self) -> bool:
        return bool(self.steps or self.seconds)

    @property
    def acts_on_each_step(self) -> bool:
        return self.is_limited or self.memory or self.trace or self.profiles_layers

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """What to add to `environment` so that the Pythons started in it record."""
        inherited = [entry for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry != BOOT_FOLDER]
        return {
            RUN_VARIABLE: self.folder,
            **({STOP_VARIABLE: str(STOP_SIGNAL)} if self.is_limited and STOP_SIGNAL else {}),
            OPTIONS_VARIABLE: json.dumps({name: value for name, value in vars(self).items() if name != "folder"}),
            "PYTHONPATH": os.pathsep.join([BOOT_FOLDER, *inherited] if inherited != [""] else [BOOT_FOLDER]),
        }

    @classmethod
    def from_variables(cls, environment: Mapping[str, str]) -> Options | None:
        folder = environment.get(RUN_VARIABLE)
        return cls(folder, **json.loads(environment.get(OPTIONS_VARIABLE, "{}"))) if folder else None
