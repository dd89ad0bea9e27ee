"""Turns a change into edits: a patch where the call is the user's own, and otherwise an argument or a variable."""

from __future__ import annotations

import ast
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from unstall.analysis.job import Job
from unstall.analysis.loaders.loader import Loader
from unstall.diagnosis.frameworks.training import is_made_by_trainer
from unstall.experiments.trials.change import Change
from unstall.experiments.trials.results import Edit
from unstall.experiments.trials.source import Source, name_of
from unstall.settings import Setting
from unstall.timeline.facts import Switched
from unstall.timeline.stacks import Line, where

_POSITIONS = {"num_workers": 5, "pin_memory": 7}  # among DataLoader's arguments
_WITH_NO_WORKERS = {"persistent_workers": "False", "prefetch_factor": "None", "multiprocessing_context": "None"}
_STATEMENTS = {"gc_freeze": ("gc", "gc.freeze()"), "tf32": ("torch", 'torch.set_float32_matmul_precision("high")')}
_BY_HAND = {
    "threads": "Call torch.set_num_threads({value}) before training.",
    "gc_freeze": "Call gc.freeze() just before training begins.",
    "tf32": 'Call torch.set_float32_matmul_precision("high") before training.',
    "detect_anomaly": "Turn anomaly detection off.",
    "fused": "Pass fused=True to the optimizer.",
    "non_blocking": "Pass non_blocking=True to the copies to the device.",
    "autocast": "Call the model inside `with torch.autocast(device.type, torch.bfloat16):`.",
    "compile": "Call model.compile() once the model is built.",
}
# By the package that makes the call.
_ARGUMENTS = {
    "transformers": {
        "fused": 'TrainingArguments(optim="adamw_torch_fused")',
        "non_blocking": 'TrainingArguments(accelerator_config={"non_blocking": True})',
        "tf32": "TrainingArguments(tf32=True)",
        "autocast": "TrainingArguments(bf16=True)",
        "compile": "TrainingArguments(torch_compile=True)",
    },
    "accelerate": {
        "non_blocking": "DataLoaderConfiguration(non_blocking=True)",
        "autocast": 'Accelerator(mixed_precision="bf16")',
    },
    "lightning": {"detect_anomaly": "Trainer(detect_anomaly=False)", "autocast": 'Trainer(precision="bf16-mixed")'},
}


class Editor:
    """`job` is a run with the change. The user's files are only read."""

    def __init__(self, change: Change, job: Job) -> None:
        self._sources: dict[str, Source | None] = {}
        self._patched: set[str] = set()
        self._done: set[object] = set()
        self._loaders = list({each.settings.id: each for rank in job.detailed for each in rank.loaders}.values())
        switched = [each for rank in job.detailed for each in rank.process.switched]
        edits = [edit for loader in self._loaders for edit in self._of_loader(loader, change.settings)]
        for setting in change.settings:
            edits += self._of_switch(setting, [each for each in switched if each.name == setting.name])
        edits += [Edit([each], f"Set the variable {shlex.quote(each)}") for each in change.shown_variables]
        edits += [Edit([words], f"Add to the command: {words}") for words in filter(None, [change.shown_arguments])]
        self.edits = list({(each.text, each.file, each.line): each for each in edits}.values())

    def patch(self) -> tuple[Path, bytes]:
        """The folder to apply it in, which is the working one if that holds all of its files, and the diff."""
        sources = [source for file in sorted(self._patched) if (source := self._sources[file])]
        folders, here = [each.path.parent for each in sources], Path.cwd().resolve()
        root = here if all(each.is_relative_to(here) for each in folders) else Path(os.path.commonpath(folders))
        return root, b"".join(each.diff(each.path.relative_to(root).as_posix()) for each in sources)

    def _of_loader(self, loader: Loader, settings: Sequence[Setting]) -> Iterator[Edit]:
        if not (values := _arguments_of(loader)):
            return
        words = [str(each) for each in settings if each.is_for(loader.name) and each.name in values]
        code = ", ".join(f"{name}={value}" for name, value in values.items())
        if is_made_by_trainer(loader):
            arguments = ", ".join(f"dataloader_{name}={value}" for name, value in values.items())
            yield Edit(words, f"TrainingArguments({arguments})")
        elif (found := self._loader_call(loader, values)) is not None:
            line, source, call = found
            positional = {name: call.args[at] for name, at in _POSITIONS.items() if at < len(call.args)}
            if self._is_first_edit_of(call):
                for name in values.keys() & positional.keys():
                    source.replace(positional[name], values[name])
                source.set_keywords(call, {name: values[name] for name in values if name not in positional})
                source.set_keywords(call, _undoing_workers(call) if values.get("num_workers") == "0" else {})
            yield self._in_patch(words, f"{name_of(call)}(..., {code})", line.file, call.lineno)
        else:
            text, place = f"Have the {loader.name} loader made with {code}.", where(loader.created_at)
            yield Edit(words, text, place.file, place.line) if place and place.is_users else Edit(words, text)

    def _loader_call(self, loader: Loader, values: dict[str, str]) -> tuple[Line, Source, ast.Call] | None:
        """The call that takes this loader's arguments and no other's, as far out as they are passed on."""
        lines = list(loader.created_at)
        while lines and not lines[0].is_users and lines[0].function == "__init__":
            del lines[0]
        found, callee = None, None
        for depth, line in enumerate(lines):
            source = self._source(line.file) if line.is_users else None
            calls = _matching(source.calls_at(line.line), callee) if source else []
            if source is None or len(calls) != 1:
                break
            (call,) = calls
            shared_with = [each for each in self._loaders if _passes_through(each, lines[: depth + 1])]
            found = (line, source, call) if all(_arguments_of(each) == values for each in shared_with) else None
            if not source.passes_on_its_keywords(call) or values.keys() & {each.arg for each in call.keywords}:
                break
            callee = line.function
        return found

    def _of_switch(self, setting: Setting, sites: Sequence[Switched]) -> Iterator[Edit]:
        words = [str(setting)]
        if setting.name == "threads" and sites and not any(each.files for each in sites):
            yield Edit(words, f"Set the variable OMP_NUM_THREADS={setting.value}")
        for site in (each for each in sites if each.files):
            if argument := _ARGUMENTS.get(site.library.removeprefix("pytorch_"), {}).get(setting.name):
                yield Edit(words, argument)
            elif (
                edit := self._insertion(setting, site) if setting.name in _STATEMENTS else self._at_call(setting, site)
            ):
                yield edit
            else:
                yield Edit(words, _BY_HAND[setting.name].format(value=setting.value), site.files[0], site.lines[0])

    def _insertion(self, setting: Setting, site: Switched) -> Edit | None:
        """Before the outermost loop around the step or, with none, before the call that trains."""
        places = [
            (file, line, source)
            for file, line in zip(site.files, site.lines, strict=True)
            if (source := self._source(file))
        ]
        loops = [(file, source, loop) for file, line, source in places if (loop := source.loop_around(line))]
        calls = [(file, source, each) for file, line, source in places if (each := source.statement_at(line))]
        for file, source, statement in (loops or calls)[-1:]:
            module, code = _STATEMENTS[setting.name]
            lines = [code] if source.imports(module) else [f"import {module}", code]
            if not self._is_first_edit_of((statement, setting.name)) or all(
                source.insert_before(statement, each) for each in reversed(lines)
            ):
                return self._in_patch([str(setting)], code, file, statement.lineno)
        return None

    def _at_call(self, setting: Setting, site: Switched) -> Edit | None:
        source = None if site.library else self._source(site.files[0])
        if source is None or setting.name not in _CALL_EDITS:
            return None
        is_wanted, edit = _CALL_EDITS[setting.name]
        calls = list(filter(is_wanted, source.calls_at(site.lines[0])))
        for call in calls:
            if self._is_first_edit_of((call, setting.name)):
                edit(source, call, setting)
        text = _BY_HAND[setting.name].format(value=setting.value)
        return self._in_patch([str(setting)], text, site.files[0], site.lines[0]) if calls else None

    def _is_first_edit_of(self, what: object) -> bool:
        """Ranks, and loaders that are made on one line, ask for the same edit."""
        is_first = what not in self._done
        self._done.add(what)
        return is_first

    def _in_patch(self, words: list[str], text: str, file: str, line: int) -> Edit:
        self._patched.add(file)
        return Edit(words, text, file, line, is_in_patch=True)

    def _source(self, file: str) -> Source | None:
        if file not in self._sources:
            try:
                self._sources[file] = Source(Path(file).resolve())
            except (OSError, SyntaxError, ValueError):
                self._sources[file] = None
        return self._sources[file]


def _arguments_of(loader: Loader) -> dict[str, str]:
    return {name: str(value) for name, value in loader.settings.overrides.items()}


def _undoing_workers(call: ast.Call) -> dict[str, str]:
    """DataLoader refuses these with no workers."""
    given = {each.arg for each in call.keywords}
    return {name: code for name, code in _WITH_NO_WORKERS.items() if name in given or None in given}


def _passes_through(loader: Loader, lines: Sequence[Line]) -> bool:
    stack = list(loader.created_at)
    return any(stack[at : at + len(lines)] == list(lines) for at in range(len(stack)))


def _matching(calls: Sequence[ast.Call], callee: str | None) -> list[ast.Call]:
    """Those of a line that may be the call to this function or, with none, to a DataLoader."""
    if callee is None or callee == "__init__":
        named = [each for each in calls if "loader" in name_of(each).lower() or name_of(each) == "__init__"]
        return named or list(calls)
    return [each for each in calls if name_of(each) == callee]


def _is_optimizer(call: ast.Call) -> bool:
    return name_of(call) in ("Adam", "AdamW", "SGD")


def _fuse(source: Source, call: ast.Call, _setting: Setting) -> None:
    has_foreach = any(each.arg == "foreach" for each in call.keywords)
    source.set_keywords(call, {"fused": "True", **({"foreach": "None"} if has_foreach else {})})


def _copies_to_a_device(call: ast.Call) -> bool:
    arguments = " ".join(map(ast.unparse, [*call.args, *call.keywords]))
    is_copy = name_of(call) == "cuda" or (name_of(call) == "to" and bool(arguments))
    return is_copy and "cpu" not in arguments.lower() and "non_blocking" not in arguments


def _turns_detection_on(call: ast.Call) -> bool:
    """A bare `detect_anomaly()` has no name under which to reach its counterpart."""
    is_qualified = isinstance(call.func, ast.Attribute)
    return name_of(call) in ("set_detect_anomaly", "set_anomaly_enabled", *["detect_anomaly"] * is_qualified)


def _set_first_argument(source: Source, call: ast.Call, setting: Setting) -> None:
    if name_of(call) == "detect_anomaly":
        source.replace(call, f"{ast.unparse(call.func).replace('detect_anomaly', 'set_detect_anomaly')}(False)")
    else:
        source.replace([*call.args, *(each.value for each in call.keywords)][0], str(setting.value))


_CALL_EDITS: dict[str, tuple[Callable[[ast.Call], bool], Callable[[Source, ast.Call, Setting], None]]] = {
    "threads": (lambda call: name_of(call) == "set_num_threads", _set_first_argument),
    "detect_anomaly": (_turns_detection_on, _set_first_argument),
    "fused": (_is_optimizer, _fuse),
    "non_blocking": (_copies_to_a_device, lambda source, call, _: source.set_keywords(call, {"non_blocking": "True"})),
}
