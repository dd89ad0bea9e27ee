"""DDP's settings, and which ranks form a data-parallel group. Under other parallelism, ranks share batches."""

from __future__ import annotations

import os
import sys
from typing import Any

from unstall.capture.datasets.reach import class_names
from unstall.capture.hooking.guard import Guard
from unstall.capture.recorder import Recorder
from unstall.capture.state.stacks import lines_of
from unstall.store import notes
from unstall.timeline.facts import DdpSettings

_WRAPPERS = frozenset({"DistributedDataParallel", "FullyShardedDataParallel"})
_DATA_DIMENSIONS = ("dp", "data", "fsdp", "ddp", "replicate", "shard", "batch")
_MOST_MODELS = 8


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    looked_at: set[int] = set()

    def note_group(_track: object, model: Any) -> None:
        if model is None or id(model) in looked_at or len(looked_at) >= _MOST_MODELS:
            return
        looked_at.add(id(model))
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            number = _group_of(model, torch.distributed)
            if number is not None:
                recorder.session.writer.note(notes.DataParallelGroup(number))
            for module in model.modules():
                if "DistributedDataParallel" in class_names(type(module)):
                    recorder.session.writer.note(_settings_of(module, torch.distributed))

    recorder.on_checked_step.append(guard.guarded(note_group))


def _settings_of(ddp: Any, distributed: Any) -> DdpSettings:
    return DdpSettings(
        str(distributed.get_backend(ddp.process_group)),
        sum(each.numel() * each.element_size() for each in ddp.parameters() if each.requires_grad),
        finds_unused=bool(ddp.find_unused_parameters and not ddp.static_graph),
        has_hook=bool(getattr(ddp, "_comm_hooks", None)),
    )


def _is_called_by_a_pipeline() -> bool:
    return any(os.path.join("distributed", "pipelining") in file for file, _, _ in lines_of(sys._getframe()))


def _group_of(model: Any, distributed: Any) -> int | None:
    """The lowest rank of those that hold the same part of the model, or a number that is as good."""
    modules = list(model.modules())
    for module in modules:
        if not _WRAPPERS.isdisjoint(class_names(type(module))):
            return int(min(distributed.get_process_group_ranks(module.process_group)))
    meshes = [each.device_mesh for each in model.parameters() if "DTensor" in class_names(type(each))]
    if not meshes:  # each stage of a pipeline may read every batch, for its inputs or its labels
        return int(distributed.get_rank()) if _is_called_by_a_pipeline() else None
    mesh = max(meshes, key=lambda mesh: mesh.ndim)
    is_sharded = any("FSDPModule" in class_names(type(module)) for module in modules)
    names = mesh.mesh_dim_names or ["dp" if is_sharded else ""] * mesh.ndim
    is_data = [(is_sharded and at == 0) or name.lower().startswith(_DATA_DIMENSIONS) for at, name in enumerate(names)]
    if not any(is_data):  # the mesh is this rank's model-parallel group, and the others are like it
        return int(mesh.mesh.flatten().tolist().index(distributed.get_rank()))
    group = tuple(slice(None) if data else at for data, at in zip(is_data, mesh.get_coordinate(), strict=True))
    return int(mesh.mesh[group].min())
