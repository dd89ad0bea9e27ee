"""What happens at each module's call and each backward pass, while a step is profiled."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from unstall.capture.hooking.dynamo import is_backward_compiled
from unstall.capture.hooking.guard import Arguments, Guard, Keywords
from unstall.capture.layers.catalog import Catalog
from unstall.capture.layers.dataflow import Dataflow
from unstall.capture.layers.step import BACKWARD, Owner, ProfiledStep, nodes_below
from unstall.capture.layers.tensors import size_of, tensors_in
from unstall.capture.state.track import Track
from unstall.timeline.codes import LOADING, Activity

# Beyond this, as in a long unrolled loop, a module's time stays with its caller.
MAX_CALLS = 20_000
_FORWARDS = frozenset({Activity.FORWARD, Activity.LOSS})
_ENDS_THE_PASS = LOADING | {Activity.UPDATE, Activity.CHECKPOINT}
_INTERRUPTS = _ENDS_THE_PASS | {Activity.GRADIENTS, Activity.COMPILE}

Finish = Callable[[Any], None]  # takes the call's result


class StepHooks:
    def __init__(self, track: Track, catalog: Catalog, guard: Guard, torch: Any, with_dataflow: bool) -> None:
        self.track = track
        self.step = ProfiledStep(track.device, torch.autograd._get_sequence_nr)
        self.dataflow = Dataflow(self.step) if with_dataflow else None
        self._catalog, self._torch = catalog, torch
        self._switch = guard.guarded(lambda owner, _gradients=None: self.step.switch(owner))
        self._inside_one_layer = False
        self._to_recompute: dict[int, list[tuple[int, bool]]] = defaultdict(list)  # by the module's id
        self._interrupted: list[Owner] = []

    def module_begins(self, args: Arguments, kwargs: Keywords, on_own_thread: bool) -> Finish | None:
        if self._inside_one_layer:
            return None
        if on_own_thread and self.track.activity in _FORWARDS:
            return self._forward(args, kwargs) if len(self.step.calls) < MAX_CALLS else None
        if self.track.activity == Activity.BACKWARD and self._torch._C._current_graph_task_id() != -1:
            return self._recompute(args[0])
        return None

    def _forward(self, args: Arguments, kwargs: Keywords) -> Finish:
        step, module, tensor = self.step, args[0], self._torch.Tensor
        step.look_away()
        depth = len(step.open)
        layer = self._catalog.layer(module, step.calls[step.open[-1]].layer if depth else None)
        dataflow = self.dataflow if self.track.activity == Activity.FORWARD else None
        inputs = dataflow.sources(tensors_in((args[1:], kwargs), tensor), is_root=not depth) if dataflow else []
        number = step.enter(layer)
        call = step.calls[number]
        self._inside_one_layer = self._catalog.is_one_layer(layer, depth)
        self._to_recompute[id(module)].append((call.first, self._inside_one_layer))

        def finish(result: Any) -> None:
            step.look_away()
            self._inside_one_layer = False
            outputs = tensors_in(result, tensor)
            call.nbytes = sum(map(size_of, outputs))
            if not layer.is_noted:
                self._catalog.note(layer, module, outputs)
            if dataflow and call.is_leaf:
                dataflow.add_module(number, module, inputs, outputs)
            elif dataflow:
                dataflow.sources(outputs)
            step.leave()
            step.begin_segment()

        step.begin_segment()
        return finish

    def _recompute(self, module: Any) -> Finish | None:
        """Activation checkpointing runs forward again, as part of the module's backward pass."""
        calls, outer = self._to_recompute.get(id(module)), self.step.owner
        if not calls:
            return None
        segment, self._inside_one_layer = calls.pop() if len(calls) > 1 else calls[0]

        def finish(_result: Any) -> None:
            self._inside_one_layer = False
            self.step.work_for(outer)

        self.step.work_for((segment, BACKWARD))
        return finish

    def backward_begins(self, roots: Any, is_reentrant: bool) -> Finish | None:
        step = self.step
        if is_backward_compiled():
            return None
        outer = step.owner if step.open or is_reentrant else None
        step.backward_begins()
        # A reentrant pass may be on a thread of the engine's, which must leave the track alone.
        ours = contextlib.nullcontext if is_reentrant else self.track.profiling
        with ours():
            handles = self._hook_nodes(roots, until_end=not is_reentrant)

        def finish(_result: Any) -> None:
            step.switch(None)
            with ours():
                while handles:
                    handles.pop().remove()
            step.switch(outer)

        return finish

    def _hook_nodes(self, roots: Any, until_end: bool) -> list[Any]:
        """A node's time runs until the next one starts, so it includes the engine's work on its results."""
        firsts = [getattr(root, "grad_fn", None) or getattr(root, "node", None) for root in roots]
        nodes = list(nodes_below([first for first in firsts if first is not None]))
        owners = ((self.step.segment_of(node), BACKWARD) for node in nodes)
        handles = [
            node.register_prehook(functools.partial(self._switch, owner))
            for node, owner in zip(nodes, owners, strict=True)
        ]
        if until_end and nodes:  # queued first, so it runs before the callback in which DDP waits for other ranks
            engine = self._torch.autograd.Variable._execution_engine
            handles.append(nodes[0].register_prehook(lambda _: engine.queue_callback(lambda: self._switch(None))))
        return handles

    def observe(self, old: int, new: int, begins: bool, _now: int) -> None:
        step = self.step
        if begins and new == Activity.COMPILED:
            layer = self._catalog.compiled_function()
            if not layer.is_noted:
                self._catalog.note(layer, None, [])
            step.enter(layer)
            step.begin_segment()
        elif not begins and old == Activity.COMPILED and step.open:
            step.leave()
            step.begin_segment()
        elif begins and new in _ENDS_THE_PASS and not step.open:
            self._interrupted.append(None)
            step.pass_ends()
        elif begins and new in _INTERRUPTS:
            self._interrupted.append(step.owner)
            step.switch(None)
        elif not begins and old in _INTERRUPTS and self._interrupted and (owner := self._interrupted.pop()):
            step.switch(owner)
