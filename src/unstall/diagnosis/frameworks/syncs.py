"""The fix that fits a sync: a framework's own switch, or another way to write the line."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PurePath

from unstall.diagnosis.attribution import Fix, Gain
from unstall.diagnosis.frameworks.training import framework_in
from unstall.messages import message
from unstall.settings import Setting
from unstall.timeline.stacks import Line, where

_TRAINER_LOOPS = ("_inner_training_loop", "_run_epoch")
_MAKES_A_TENSOR = re.compile(r"\b(tensor|as_tensor|new_tensor|[A-Z][a-z]+Tensor)\(")
_READS_A_VALUE = re.compile(r"\.(item|tolist|cpu|numpy)\(|\b(float|int|print)\(")
_SHAPED_BY_VALUES = re.compile(r"\b(nonzero|masked_select|unique\w*|argwhere)\(")
_BRANCHES = re.compile(r"^(if|elif|while|assert)\b")


def fix_for_sync(stack: Sequence[Line], is_hidden: bool, gain: Gain) -> Fix:
    """`is_hidden` if it is inside an operator."""
    users = where(tuple(stack))
    inside = list(stack[: stack.index(users)] if users and users.is_users else stack)
    functions, framework = {line.function for line in inside}, framework_in(inside)
    if any(PurePath(line.file).name == "grad_scaler.py" for line in inside):
        effects = [message("fused.rounds")]
        return Fix(message("host_sync.scaler"), gain, effects, [Setting("fused", True)])
    if framework == ["transformers"] and inside[0].function in _TRAINER_LOOPS:
        return Fix(message("transformers.nan_filter"), gain, [message("transformers.logs_nan")])
    if framework == ["transformers"] and "_maybe_log_save_evaluate" in functions:
        return Fix(message("transformers.log_less"), gain)
    if framework == ["lightning"] and "__to_tensor" in functions:
        return Fix(message("lightning.log_tensors"), gain)
    if framework == ["lightning"] and not is_hidden:
        return Fix(message("lightning.log_less"), gain)
    return _by_source(users.source if users else "", is_hidden, gain)


def _by_source(source: str, is_hidden: bool, gain: Gain) -> Fix:
    if is_hidden and _MAKES_A_TENSOR.search(source):
        return Fix(message("host_sync.make_once"), gain)
    if "synchronize(" in source:
        return Fix(message("host_sync.unneeded"), gain)
    if _BRANCHES.search(source):
        return Fix(message("host_sync.branch"), gain)
    if _SHAPED_BY_VALUES.search(source) or (is_hidden and not _READS_A_VALUE.search(source)):
        return Fix(message("host_sync.fixed_shapes"), gain)
    return Fix(message("host_sync.fix"), gain, [message("host_sync.lags")])
