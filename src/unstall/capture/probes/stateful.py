"""torchdata's StatefulDataLoader, which shares only `__next__` and the fetchers with torch's own."""

from __future__ import annotations

from typing import Any

from unstall.capture.guard import Probe
from unstall.capture.recorder import Recorder


def install(recorder: Recorder, probe: Probe, torch: Any) -> None:
    def hook(module: Any) -> None:
        hooks = recorder.loader_hooks
        loader, parallel = module.StatefulDataLoader, module._StatefulMultiProcessingDataLoaderIter
        probe.hook(loader, "__init__", lambda args, _: args[0], hooks.registry.created)
        probe.hook(loader, "__iter__", hooks.before_iter, hooks.after_iter)
        # state_dict() makes the first iterator, if it comes before any iter().
        probe.hook(loader, "_get_iterator", lambda args, _: hooks.registry.prepare(args[0]))
        probe.hook(parallel, "_process_data", hooks.on_delivery)
        probe.hook(parallel, "_shutdown_workers", hooks.before_teardown, hooks.after_teardown)

    recorder.when_imported("torchdata.stateful_dataloader.stateful_dataloader", probe, hook)
