"""What an event is, by its category and name. All that we know of torch's and the vendors' names is here."""

from __future__ import annotations

import enum
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from unstall.masking import mask_file, mask_name
from unstall.timeline.codes import Activity
from unstall.timeline.stacks import Line
from unstall.timeline.table import Codes, Flags, Table
from unstall.timeline.traced import CallKind, KernelKind

T = TypeVar("T")
_LONGEST_NAME = 400


class Role(enum.IntEnum):
    """Beside `CallKind`, whose values come first."""

    STEP = 16
    KERNEL = 17
    MEMORY = 18  # a copy or a memset on the device


class Direction(enum.IntEnum):
    NONE = 0
    TO_DEVICE = 1
    TO_HOST = 2


# In lower case. Others repeat these on the device's lanes, or are not work.
CATEGORIES: dict[str, int] = {
    **dict.fromkeys(("cpu_op", "operator"), CallKind.OPERATOR),
    "user_annotation": CallKind.ANNOTATION,
    "python_function": CallKind.FUNCTION,
    **dict.fromkeys(("runtime", "cuda_runtime", "cuda_driver", "hip_runtime"), CallKind.RUNTIME),
    "kernel": Role.KERNEL,
    **dict.fromkeys(("memcpy", "memset", "gpu_memcpy", "gpu_memset"), Role.MEMORY),
}
OTHER_DEVICE = re.compile(r"(xpu|mtia|hpu|npu|mlu|musa|xla|privateuse1)_")


def _rules(rules: dict[T, str], flags: int = 0) -> list[tuple[T, re.Pattern[str]]]:
    return [(result, re.compile(pattern, flags)) for result, pattern in rules.items()]


# In each table, the first rule that fits decides.
_RUNTIME_CALLS = _rules(
    {
        CallKind.LAUNCH: r"Launch(?!Host)",
        CallKind.COPY: r"Memcpy",
        CallKind.SYNC: r"Synchronize",
        CallKind.SETUP: r"Malloc|Alloc|Free|HostRegister|(Module|Library)Load|GraphInstantiate|(Begin|End)Capture",
    }
)
_ACTIVITIES = _rules(
    {
        Activity.NEXT: r"^enumerate\(DataLoader\)#",
        Activity.UPDATE: r"^Optimizer\.step#",
        Activity.GRADIENTS: r"^Optimizer\.zero_grad#|clip_grad\.py\(\d+\): clip_grad",
        Activity.BACKWARD: r"^autograd::engine::|^[\w:]+Backward\d*$|^torch::autograd::|method run_backward of",
        Activity.COLLECTIVE: r"^(c10d|_c10d_functional)::|^(nccl|gloo):|^record_param_comms$",
        Activity.COMPILE: r"\(dynamo_timed\)$|^_compile\.compile_inner|^entire_frame_compile",
        Activity.CHECKPOINT: r"torch/serialization\.py\(\d+\): save$",
        Activity.FORWARD: r"^nn\.Module: |DataParallel\.forward$|^Torch-Compiled Region|^\W*forward\W*$"
        r"|^unstall::(forward|loss|compiled)$",
    }
)
_KERNELS = _rules(
    {
        KernelKind.communication: r"^(void )?[nr]ccl|ncclDevKernel|msccl|nvshmem|deep_ep::|cross_device_reduce"
        r"|(multimem|one_shot|two_shot)_all_(reduce|gather)",
        KernelKind.attention: r"flash|fmha|attention|attn|sdpa",
        KernelKind.convolution: r"conv(?!ert)|fprop|[dw]grad|winograd|igemm_|implicit_gemm|im2col|col2im",
        KernelKind.matrix: r"gemm|gemv|matmul|^Cijk_|^nvjet|^triton_tem|splitKreduce",
        KernelKind.copy: r"copy|transpose|nchwToNhwc|nhwcToNchw",
        KernelKind.elementwise: r"elementwise|^triton_poi|multi_tensor_apply|SubTensorOp",
    },
    re.IGNORECASE,
)
_OPERATORS = _rules(
    {
        KernelKind.communication: r"^(c10d|_c10d_functional)::|^record_param_comms$",
        KernelKind.attention: r"attention|flash_attn",
        KernelKind.convolution: r"^aten::\w*conv(?!ert)",
        KernelKind.matrix: r"^aten::(_scaled_mm|_int_mm|mm|bmm|addmm|baddbmm|addbmm|matmul|linear|mv|addmv|einsum)$",
        KernelKind.copy: r"^aten::(to|_to_copy|copy_|clone|contiguous|cat|stack|item|_local_scalar_dense)$",
        KernelKind.elementwise: r"^triton_poi|^aten::(_foreach_\w+|r?sub|add|mul|div|neg|pow|r?sqrt|exp|log|abs|lerp"
        r"|addc(mul|div)|relu|gelu|silu|tanh|sigmoid|threshold|clamp(_min|_max)?|where|fill|zero|masked_fill)"
        r"(_|_backward)?$",
    }
)
# These say nothing of where a forward pass begins or ends.
_MOVES_DATA = re.compile(
    r"(aten::)?(to|_to_copy|copy_|item|is_nonzero|empty\w*|detach_?|lift_fresh|_?pin_memory|is_pinned|ones_like)$"
)
_SPLITS_A_MODEL = re.compile(r"(nccl:|c10d::)_?(all_?to_?all|reduce_scatter)")
_FULL_FP32 = re.compile(r"(?<!16_)sgemm|f32f32_f32f32_f32\w*_ffma|^Cijk_[A-Za-z]+_[A-Za-z]+_S_?B")
_TENSOR_CORES = re.compile(r"tensorop|tf32|wmma|_MX_")
_DIRECTIONS = _rules({Direction.TO_DEVICE: r"HtoD|HostToDevice", Direction.TO_HOST: r"DtoH|DeviceToHost"})
_FUNCTION = re.compile(r"(.+)\((\d{1,9})\): (.+)")
_ADDRESS, _UNPRINTABLE = re.compile(r" at 0x[0-9a-f]+"), re.compile(r"[\x00-\x1f\x7f-\x9f]")
# torch cuts the folders of `sys.path` off a file's name, so a library is known only by its own.
_LIBRARIES = sys.stdlib_module_names | {
    *("torch", "torchvision", "torchaudio", "torchdata", "torchrec", "torchmetrics", "triton", "numpy", "PIL", "tqdm"),
    *("transformers", "accelerate", "datasets", "diffusers", "peft", "timm", "deepspeed", "apex", "ray", "wandb"),
    *("lightning", "lightning_fabric", "pytorch_lightning", "typing_extensions", "unstall"),
}


@dataclass(frozen=True, eq=False)
class Meanings(Table):
    """A row for each name."""

    role: Codes  # CallKind or Role
    activity: Codes
    computes: Codes  # KernelKind
    direction: Codes  # of a copy
    is_pinned: Flags
    is_pageable: Flags
    is_async: Flags
    is_full_fp32: Flags
    is_multi_tensor: Flags
    moves_data: Flags


def meanings_of(labels: list[tuple[int, str]]) -> Meanings:
    """Each label is the role that its category gives, and a name."""
    rows = [_meaning(role, name[:_LONGEST_NAME]) for role, name in labels]
    return Meanings.of(**{column: [row[column] for row in rows] for column in rows[0]}) if rows else Meanings.of()


def _meaning(role: int, name: str) -> dict[str, int]:
    activity, computes = Activity.OTHER, KernelKind.other
    if role == CallKind.RUNTIME:
        role = _first(_RUNTIME_CALLS, name, CallKind.RUNTIME)
    elif role in (Role.KERNEL, Role.MEMORY):
        computes = _first(_KERNELS, name, computes) if role == Role.KERNEL else KernelKind.copy
    elif name.startswith("ProfilerStep#"):
        role = Role.STEP
    else:
        activity = _first(_ACTIVITIES, name, activity)
        if name.startswith("nn.Module: "):
            role = CallKind.MODULE
        elif role == CallKind.OPERATOR and "#" in name:  # before 2022, annotations were filed as operators
            role = CallKind.ANNOTATION
        elif role == CallKind.OPERATOR:
            computes = _first(_OPERATORS, name, computes)
    return {
        "role": role,
        "activity": activity,
        "computes": computes,
        "direction": _first(_DIRECTIONS, name, Direction.NONE) if role == Role.MEMORY else Direction.NONE,
        "is_pinned": "Pinned" in name,
        "is_pageable": "Pageable" in name,
        "is_async": "Async" in name,
        "is_full_fp32": role == Role.KERNEL and bool(_FULL_FP32.search(name)) and not _TENSOR_CORES.search(name),
        "is_multi_tensor": "multi_tensor_apply" in name,
        "moves_data": bool(_MOVES_DATA.match(name)),
    }


def _first(rules: list[tuple[T, re.Pattern[str]]], name: str, otherwise: T) -> T:
    return next((result for result, pattern in rules if pattern.search(name)), otherwise)


def shows_ddp(names: Sequence[str]) -> bool:
    """DDP may wrap only a part of a model that is otherwise split over the ranks."""
    return "DistributedDataParallel.forward" in names and not any(map(_SPLITS_A_MODEL.match, names))


def plain_name(role: int, name: str) -> str:
    """Without what makes one function look like many."""
    return _ADDRESS.sub("", name) if role == CallKind.FUNCTION else name


def shown(name: str) -> str:
    """Safe to print and to share."""
    return mask_name(_UNPRINTABLE.sub(" ", name[:_LONGEST_NAME]))


def line_of(role: int, name: str) -> Line:
    """A Python function is at the line of its `def`. All else has line 0, and its name in place of a file."""
    if role != CallKind.FUNCTION or not (found := _FUNCTION.fullmatch(_UNPRINTABLE.sub(" ", name[:_LONGEST_NAME]))):
        return Line(shown(name), 0, shown(name))
    file = found[1]
    is_library = file.partition("/")[0].removesuffix(".py") in _LIBRARIES or re.search(
        r"^<|-packages/|lib/python", file
    )
    return Line(mask_file(file), int(found[2]), shown(found[3]), is_users=not is_library or file.startswith("<ipython"))
