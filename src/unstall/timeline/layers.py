"""What `--layers` measured in the steps that it profiled. A `step` column holds the step's number."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from unstall.timeline.facts import Graph, Layer
from unstall.timeline.table import Codes, Flags, Floats, Instants, Integers, Table


@dataclass(frozen=True, eq=False)
class LayerSteps(Instants):
    step: Integers
    calls: Integers
    trained: Flags
    outside_forward: Floats  # seconds in no module
    outside_backward: Floats


@dataclass(frozen=True, eq=False)
class ModuleCalls(Table):
    """A step's calls are in the order in which they began. Their times leave out the modules that they call."""

    step: Integers
    layer: Integers  # a Layer's id
    parent: Integers  # a place among the step's calls
    forward: Floats
    backward: Floats
    nbytes: Integers


@dataclass(frozen=True, eq=False)
class LayerProbes(Table):
    step: Integers
    probe: Codes  # a place in PROBE_NAMES
    forward: Floats
    backward: Floats


@dataclass(frozen=True, eq=False)
class LayerTimeline:
    layers: Sequence[Layer] = ()
    steps: LayerSteps = field(default_factory=LayerSteps.of)
    calls: ModuleCalls = field(default_factory=ModuleCalls.of)
    probes: LayerProbes = field(default_factory=LayerProbes.of)
    graphs: Sequence[Graph] = ()
    unmatched_options: Sequence[str] = ()
