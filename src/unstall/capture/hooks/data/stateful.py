"""torchdata's StatefulDataLoader, which shares only `__next__` and the fetchers with torch's own."""

from __future__ import annotations

from typing import Any

from unstall.capture.hooking.guard import Guard
from unstall.capture.recorder import Recorder


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    def hook(module: Any) -> None:
        hooks = recorder.loader_hooks
        loader, parallel = module.StatefulDataLoader, module._StatefulMultiProcessingDataLoaderIter
        guard.hook(loader, "__init__", lambda args, _: args[0], hooks.registry.created)
        guard.hook(loader, "__iter__", hooks.before_iter, hooks.after_iter)
        # state_dict() makes the first iterator, if it comes before any iter().
        guard.hook(loader, "_get_iterator", lambda args, _: hooks.registry.prepare(args[0]))
        guard.hook(parallel, "_process_data", hooks.on_delivery)
        guard.hook(parallel, "_shutdown_workers", hooks.before_teardown, hooks.after_teardown)

    recorder.when_imported("torchdata.stateful_dataloader.stateful_dataloader", guard, hook)
