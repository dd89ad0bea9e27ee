import subprocess
import sys
import textwrap

import psutil
import pytest

from unstall.errors import UnstallError
from unstall.experiments.harness import target
from unstall.experiments.harness.takeover import Rules
from unstall.experiments.harness.target import Target, Task, parse_target, run_task

TASK = """
import multiprocessing, os, sys

def look(taken, options, progress):
    progress("begun")
    if options.get("fail"):
        raise ValueError("planted")
    if options.get("crash"):
        os.kill(os.getpid(), 9)
    batches = [batch.tolist() if hasattr(batch, "tolist") else batch for batch in taken.batches]
    return {"name": taken.name, "batches": batches, "argv": sys.argv[1:], "construction_s": taken.construction_s,
            "loaders": [str(seen) for seen in taken.loaders], "python": sys.executable,
            "step_ms": taken.step and taken.step.ms,
            "workers": [child.pid for child in multiprocessing.active_children()]}
"""

PRELUDE = """
import atexit, os, sys, time
assert "torch" not in sys.modules
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

class Numbers(Dataset):
    def __len__(self): return 4
    def __getitem__(self, index): return index

class Held(Numbers):
    def __getitem__(self, index): return -index
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "task.py").write_text(TASK)
    return tmp_path


def look_at(project, body, *arguments, pick=None, times_steps=False, **options):
    (project / "train.py").write_text(PRELUDE + textwrap.dedent(body))
    return run_task(parse_target(["train.py", *arguments]), Task("task:look", options, Rules(pick, times_steps)))


def test_the_first_training_loader_is_taken_and_the_script_goes_no_further(project, capfd):
    seen = look_at(
        project,
        """
        if __name__ == "__main__":
            print("hello")
            atexit.register(print, "at exit")
            with torch.no_grad():
                list(DataLoader(Held()))
            with torch.inference_mode():
                list(DataLoader(Held()))
            time.sleep(0.2)
            try:
                for batch in DataLoader(Numbers(), batch_size=2, num_workers=1, persistent_workers=True,
                                        multiprocessing_context="spawn"):
                    print("trained")
            finally:
                print("finally")
        """,
        "--json",
        "a b",
    )
    assert (seen["name"], seen["batches"], seen["argv"]) == ("Numbers", [[0, 1], [2, 3]], ["--json", "a b"])
    assert seen["construction_s"] >= 0.2
    assert [psutil.pid_exists(pid) for pid in seen["workers"]] == [False]
    assert capfd.readouterr() == ("", "hello\n")


def test_the_scripts_own_module_may_have_the_name_of_a_standard_one(project):
    (project / "statistics.py").write_text("ROWS = [7]")
    seen = look_at(project, "from statistics import ROWS\nnext(iter(DataLoader(ROWS)))")
    assert seen["batches"] == [[7]]


def test_the_outer_loader_of_a_chain_is_taken(project):
    seen = look_at(
        project,
        """
        class Packer(IterableDataset):
            def __iter__(self):
                inner = iter(DataLoader(Numbers(), batch_size=None))
                first = next(inner)
                return (first + 10 * number for number in inner)

        next(iter(DataLoader(Packer(), batch_size=3)))
        """,
    )
    assert (seen["name"], seen["batches"]) == ("Packer", [[10, 20, 30]])


TWO_LOADERS = """
    train = DataLoader(Numbers(), batch_size=4)
    held = DataLoader(Held(), batch_size=4)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    while True:
        for batch in train:
            print("trained")
            optimizer.step()
"""


def test_a_picked_loader_is_taken_before_any_training(project, capfd):
    seen = look_at(project, TWO_LOADERS, pick="Held")
    assert seen["batches"] == [[0, -1, -2, -3]]
    assert seen["loaders"] == ["1: Numbers at train.py:14", "2: Held at train.py:15"]
    assert "trained\n" not in capfd.readouterr().err


def test_a_pick_that_fits_nothing_stops_the_training_and_lists_the_loaders(project):
    with pytest.raises(UnstallError, match=r"began to train with no loader that fits --loader 7\. It made 1: Numbers"):
        look_at(project, TWO_LOADERS, pick="7")


def test_real_steps_wait_for_the_devices_in_use_on_any_accelerator(project):
    script = """
        import types
        queued = {0: 0, 1: 0}
        torch.npu = types.SimpleNamespace(
            is_available=lambda: True, device_count=lambda: 2, memory_reserved=lambda index: 1000 * index
        )

        def synchronize(index=None):
            time.sleep(queued.pop(index or 0))

        batches = iter(DataLoader(range(100)))
        torch.accelerator = types.SimpleNamespace(
            current_accelerator=lambda: types.SimpleNamespace(type="npu"), synchronize=synchronize,
            is_available=lambda: False,
        )
        for batch in batches:
            queued[1] = 0.05
    """
    assert look_at(project, script, times_steps=True)["step_ms"] >= 50


def test_an_error_of_the_task_does_not_reach_the_scripts_handlers(project, capfd):
    script = """
        try:
            next(iter(DataLoader(Numbers())))
        except BaseException:
            print("caught")
    """
    with pytest.raises(UnstallError, match="ValueError: planted"):
        look_at(project, script, fail=True)
    assert "caught\n" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("pass", r"train\.py ended without making a DataLoader"),
        ("raise SystemExit(3)", r"exited \(3\)"),
        ("1 / 0", "failed before its loader gave a batch: ZeroDivisionError"),
        ("import torch; torch.multiprocessing.spawn(print)", "starts its own ranks"),
        ("import os; os._exit(4)", "exited with status 4"),
    ],
)
def test_a_script_that_gives_no_loader_is_explained(project, script, message):
    (project / "train.py").write_text(script)
    with pytest.raises(UnstallError, match=message):
        run_task(Target(script="train.py"), Task("task:look"))


@pytest.mark.parametrize("name", ["data:make", "data.py:make"])
def test_a_factory_may_return_any_iterable(project, name):
    (project / "data.py").write_text("def make():\n    yield from [[1], [2]]")
    progress = []
    assert run_task(parse_target([name]), Task("task:look"), progress.append)["batches"] == [[1], [2]]
    assert progress == ["begun"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent:make", "no module absent"),
        ("data:absent", "data has no absent"),
        ("data:rows", "is a list, and TARGET must name a function"),
        ("data:nothing", "returned NoneType"),
        ("broken:make", "No module named 'its_dependency'"),
    ],
)
def test_a_bad_factory_is_explained(project, name, message):
    (project / "data.py").write_text("rows = []\ndef nothing(): pass")
    (project / "broken.py").write_text("import its_dependency")
    with pytest.raises(UnstallError, match=message):
        run_task(parse_target([name]), Task("task:look"))


def test_a_killed_child_is_explained():
    with pytest.raises(UnstallError, match="signal 9"):
        run_task(Target(factory="builtins:list"), Task("task:look", {"crash": True}))


@pytest.mark.parametrize(
    ("words", "message"),
    [(["absent.py"], "does not exist"), (["."], "is a folder"), (["data:make", "--json"], "come before TARGET")],
)
def test_bad_words_are_explained(words, message):
    with pytest.raises(UnstallError, match=message):
        parse_target(words)


def test_the_scripts_python_needs_nothing_of_ours_installed(project, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    python = str(project / "bare/bin/python")
    monkeypatch.setattr(target, "script_python", lambda: python)
    with pytest.raises(UnstallError, match="has no torch"):
        run_task(Target(factory="builtins:list"), Task("task:look"))

    (project / "site").mkdir()
    (project / "site/torch.py").touch()
    env = {"PYTHONPATH": str(project / "site")}
    with pytest.raises(UnstallError, match="has no numpy"):
        run_task(Target(factory="builtins:list"), Task("task:look"), env=env)

    (project / "site/numpy.py").touch()
    assert run_task(Target(factory="builtins:list"), Task("task:look"), env=env)["python"] == python
