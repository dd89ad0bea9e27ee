"""Looks inside a line that only hands the loop over to a framework, such as `trainer.fit()`."""

from __future__ import annotations

import itertools
from collections import defaultdict
from pathlib import PurePath

from unstall.diagnosis.attribution import Attribution
from unstall.messages import Message, message
from unstall.timeline.stacks import Line, Stack, packages_of, where

_FRAMEWORKS = {"lightning", "pytorch_lightning", "transformers"}
_RUN_THE_LOOP = {"fit", "validate", "test", "predict", "train", "evaluate"}
_CALL_HOOKS = {"_call_callback_hooks", "_call_lightning_module_hook", "call_event"}
_MOST_NAMED = 3
_SMALLEST_SHARE = 0.05


def with_callbacks(found: Attribution) -> Attribution:
    """Names the callbacks and methods that hold the hottest line's time."""
    hottest = found.profile.hottest()
    if not hottest or not hottest[0].where.is_users:
        return found
    seconds: defaultdict[tuple[str, str], float] = defaultdict(float)
    for stack, states in found.profile.seconds.items():
        if where(stack) == hottest[0].where and (line := _callback_in(stack)) is not None:
            seconds[line.function, "/".join(PurePath(line.file).parts[-2:])] += sum(states)
    shares = sorted(((each / hottest[0].lost_s, name) for name, each in seconds.items()), reverse=True)
    if not (named := [(share, name) for share, name in shares[:_MOST_NAMED] if share >= _SMALLEST_SHARE]):
        return found
    parts: list[Message] = [
        message("callback.share", function=function, file=file, share=share) for share, (function, file) in named
    ]
    if (rest := 1 - sum(share for share, _ in named)) >= 0.005:
        parts.append(message("callback.rest", share=rest))
    advice = message("callback.fix", function=named[0][1][0]) if found.cause == "loop_code" else found.fix.advice
    return found.advising(advice, message("callback.inside", parts=parts))


def _callback_in(stack: Stack) -> Line | None:
    """The callback that the framework was calling, or else its own innermost method."""
    inside = list(itertools.takewhile(lambda line: not line.is_users, stack))
    own = [line for line in inside if _FRAMEWORKS & packages_of([line])]
    if not any(line.function in _RUN_THE_LOOP and PurePath(line.file).name == "trainer.py" for line in own):
        return None
    for place, caller in enumerate(inside):
        if caller.function in _CALL_HOOKS:
            hooks = [line for line in inside[:place] if line.function.startswith("on_")]
            if hooks:
                return hooks[-1]
    methods = [line for line in own if not line.function.startswith("<")]
    return next(
        (line for line in methods if PurePath(line.file).parts[-2:] == ("transformers", "trainer.py")), methods[0]
    )
