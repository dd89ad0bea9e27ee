"""For tests that record in their own process. A conftest imports these."""

import contextlib
import gc
import itertools
import multiprocessing.process
import multiprocessing.queues
import os
import signal
import sys

import pytest
import torch
import torch._dynamo

import unstall
from unstall.analysis.job import analyse
from unstall.sources.recorded.run import open_run
from unstall.store.reader import read_run


def hooks():
    loaders = torch.utils.data.dataloader
    owners = (loaders.DataLoader, loaders._BaseDataLoaderIter, multiprocessing.process.BaseProcess)
    return [
        *({name: value for name, value in vars(owner).items() if callable(value)} for owner in owners),
        (torch.nn.Module.__call__, torch.nn.Module.zero_grad, torch.Tensor.to, torch.Tensor.item),
        (torch.save, torch.autograd._engine_run_backward, multiprocessing.queues._ForkingPickler),
        [finder for finder in sys.meta_path if type(finder).__module__.startswith("unstall")],
        (list(gc.callbacks), signal.getsignal(signal.SIGURG), os.environ.get("PYTHONPATH")),
    ]


@pytest.fixture(autouse=True)
def no_hook_is_left_installed():
    before = hooks()
    yield
    assert hooks() == before


@pytest.fixture
def recorded(tmp_path):
    """`with recorded() as run:` gives `run.summary`, `run.rank` and its raw `run.log` afterwards."""
    numbers = itertools.count()

    @contextlib.contextmanager
    def record(**options):
        with unstall.record(tmp_path / f"run-{next(numbers)}", **options) as run:
            yield run
        run.summary = run.report()
        run.rank = analyse(open_run(run.path)).lead
        (run.log,) = [log for log in read_run(run.path).logs if log.origin == run.rank.process.started]
        assert not [note for note in run.summary.notes if "hook failed" in note]

    return record
