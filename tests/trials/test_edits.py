"""Settings take effect in a real job, and the patch makes the job do the same without them."""

import runpy
import subprocess
import sys
import textwrap

import pytest
from support.forked import Forked

from unstall.analysis.job import analyse
from unstall.experiments.trials.change import named_changes
from unstall.experiments.trials.edits import Editor
from unstall.experiments.trials.source import Source
from unstall.sources.recorded.run import open_run

HEAD = """\
import torch
from torch.utils.data import DataLoader

class Train(list): pass
class Test(list): pass
train, test = Train([torch.ones(1)] * 4), Test([torch.ones(1)] * 2)  # é
model = torch.nn.Linear(1, 1)
optimizer = None
"""
TAIL = """
def fit():
    for _ in range(2):
        for loader in loaders:
            for batch in loader:
                model(batch).sum().backward()
fit()
import gc as collector
seen = [[(each.num_workers, each.persistent_workers) for each in loaders], torch.get_num_threads()]
seen += [torch.is_anomaly_enabled(), optimizer and optimizer.defaults["fused"], collector.get_freeze_count() > 0]
"""
ONE = "loaders = [DataLoader(train)]\n"
WORKERS = ["Train:num_workers=1", "Train:persistent_workers=True"]
PATCHED = {
    "added": (ONE, WORKERS),
    "replaced": ("n = 0\nloaders = [DataLoader(train, num_workers=n), \n DataLoader(test)]", WORKERS),
    "a line each": ("loaders = [torch.utils.data.DataLoader(\n    train,\n    batch_size=1,  # few\n)]", WORKERS),
    "positional": ("loaders = [DataLoader(train, 1, False, None, None, 0)]", WORKERS),
    "spread": ("more = dict(num_workers=0)\nloaders = [DataLoader(train, **more)]", WORKERS),
    "brackets": ("loaders = [DataLoader((train))]", WORKERS),
    "helper": ("def make(d, **k):\n    return DataLoader(d, **k)\nloaders = [make(train),\n make(test)]", WORKERS),
    "one line for all": ("loaders = [DataLoader(each) for each in (train, test)]", ["num_workers=1"]),
    "no workers": ("loaders = [DataLoader(train, num_workers=1, persistent_workers=True)]", ["num_workers=0"]),
    "threads": (ONE + "torch.set_num_threads(1)", ["threads=3"]),
    "gc": (ONE, ["gc_freeze=True"]),
    "anomaly": (ONE + "torch.autograd.set_detect_anomaly(True)", ["detect_anomaly=False"]),
    "fused": (ONE + "optimizer = torch.optim.AdamW([{'params': model.parameters()}], foreach=True)", ["fused=True"]),
}


def run(folder, script, settings=()):
    def job(_recorder):
        import gc

        gc.unfreeze()
        return runpy.run_path(str(script))["seen"]

    forked = Forked(folder, job, settings=list(settings))
    code, seen = forked.finish()
    assert code == 0
    return seen, analyse(open_run(forked.folder))


def editor_for(settings, job):
    return Editor(*named_changes(settings, [], []), job)


@pytest.fixture(autouse=True)
def in_the_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check_patch(tmp_path, source, settings, monkeypatch):
    script = tmp_path / "my train.py"
    script.write_bytes(source)
    # Or this file would count as the script's caller, and get the edit.
    monkeypatch.setattr(
        "unstall.capture.state.stacks._OURS",
        (*sys.modules["unstall.capture.state.stacks"]._OURS, __file__.rpartition("/trials/")[0]),
    )
    (before, _), (wanted, job) = run(tmp_path / "before", script), run(tmp_path / "set", script, settings)
    folder, diff = editor_for(settings, job).patch()
    assert (script.read_bytes(), folder) == (source, tmp_path)
    subprocess.run(["git", "apply"], input=diff, check=True)
    assert before != wanted == run(tmp_path / "after", script)[0]
    return script.read_bytes()


@pytest.mark.parametrize(("middle", "settings"), PATCHED.values(), ids=PATCHED)
def test_the_patch_does_what_the_setting_did(tmp_path, monkeypatch, middle, settings):
    check_patch(tmp_path, (HEAD + middle + TAIL).encode(), settings, monkeypatch)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
        lambda text: text.rstrip().replace("    ", "\t").encode(),
    ],
)
def test_a_file_stays_as_its_editor_saved_it(tmp_path, monkeypatch, saved):
    text = HEAD + "'é'; " + ONE + TAIL
    edited = check_patch(tmp_path, saved(text), ["num_workers=1", "gc_freeze=True"], monkeypatch)
    wanted = text.replace("DataLoader(train)", "DataLoader(train, num_workers=1)")
    assert edited == saved(wanted.replace("    for _ in", "    import gc\n    gc.freeze()\n    for _ in"))


def test_a_line_that_makes_other_loaders_too_is_left_to_the_user(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(HEAD + "loaders = [DataLoader(each) for each in (train, test)]" + TAIL, encoding="utf-8")
    editor = editor_for(WORKERS, run(tmp_path / "run", script, WORKERS)[1])
    (edit,) = editor.edits
    assert (edit.is_in_patch, edit.line, "the Train loader" in edit.text, editor.patch()[1]) == (False, 9, True, b"")


def test_threads_that_the_job_does_not_set_are_a_variable(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(HEAD + ONE + TAIL, encoding="utf-8")
    seen, job = run(tmp_path / "run", script, ["threads=3"])
    assert (seen[1], [each.text for each in editor_for(["threads=3"], job).edits]) == (
        3,
        ["Set the variable OMP_NUM_THREADS=3"],
    )


@pytest.mark.parametrize(
    ("call", "edited"),
    [
        ("f()", "f(a=1)"),
        ("f(x,)", "f(x, a=1)"),
        ("f(x for x in y)", "f((x for x in y), a=1)"),
        ("f(x  # why\n)", "f(x, a=1  # why\n)"),
        ("f(**{**k, 'b': 2})", "f(**{**k, 'b': 2, \"a\": 1})"),
        ("f(**k or {})", 'f(**{**(k or {}), "a": 1})'),
        ("f(**k, **m)", 'f(**{**k, **m, "a": 1})'),
    ],
)
def test_a_keyword_is_added_to_any_call(tmp_path, call, edited):
    path = tmp_path / "a.py"
    path.write_text(textwrap.dedent(call) + "\n")
    source = Source(path)
    source.set_keywords(source.calls_at(1)[0], {"a": "1"})
    subprocess.run(["git", "apply"], input=source.diff("a.py"), check=True)
    assert path.read_text() == edited + "\n"
