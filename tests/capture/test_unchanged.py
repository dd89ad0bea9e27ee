"""Recording changes nothing about training."""

import contextlib
import copy
import io
import pickle
import random
import signal
import warnings

import numpy as np
import pytest
import torch
from support.models import Rows, batches, sgd, train
from torch import nn
from torch.utils.data import DataLoader

import unstall
from unstall.capture.loaders import fetches


class Noisy(Rows):
    def __getitem__(self, index):
        return super().__getitem__(index) + torch.rand(4) + random.random() + np.random.rand()


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(8, 4))


def everything_about_training(workers):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    loader = DataLoader(Noisy(16), batch_size=4, shuffle=True, num_workers=workers, pin_memory=True)  # it warns
    seen = []
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for batch in (batch for _ in range(2) for batch in loader):
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            schedule.step()
            seen += [batch.tolist(), loss.item()]
    state = [value.tolist() for value in model.state_dict().values()]
    generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    return seen, state, generators, [(str(each.message), each.filename, each.lineno) for each in warned]


@pytest.mark.parametrize("workers", [0, 2])
def test_losses_parameters_order_generators_and_warnings_are_identical(recorded, workers):
    without = everything_about_training(workers)
    with recorded() as run:
        assert everything_about_training(workers) == without
    assert run.summary.steps == 8


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_copies_and_exports_hold_nothing_of_ours(recorded):
    model, x, loader = network(), torch.ones(2, 4), batches(2)
    with recorded():
        train(loader, model)
        model.eval()
        saved, scripted = io.BytesIO(), io.BytesIO()
        torch.save((model, sgd(model)), saved)
        torch.jit.save(torch.jit.script(model), scripted)
        exports = [torch.export.export(model, (x,), strict=strict) for strict in (True, False)]
        copies = [copy.deepcopy(model), torch.jit.trace(model, x), torch.fx.symbolic_trace(model)]
        copies += [each.module() for each in exports]
        assert all(torch.equal(each(x), model(x)) for each in copies)
        pickled = pickle.dumps((copies[0], loader, torch.save, nn.utils.clip_grad_norm_))
    assert not any(b"unstall" in data for data in (saved.getvalue(), scripted.getvalue(), pickled))
    assert not any("unstall" in each.graph_module.code for each in exports)


def test_a_failing_hook_turns_itself_off_says_so_once_and_is_listed(tmp_path, monkeypatch, capfd):
    without = everything_about_training(0)
    monkeypatch.setattr(fetches, "_first_and_slowest", lambda _: 1 / 0)
    with unstall.record(tmp_path / "run") as run:
        assert everything_about_training(0) == without
    assert capfd.readouterr().err.count("the fetch hook failed") == 1
    report = run.report()
    assert report.steps == 8
    assert any("fetch hook failed" in note and "ZeroDivisionError" in note for note in report.notes)


def test_what_the_scripts_signal_handler_raises_inside_a_hook_reaches_the_script(recorded, monkeypatch):
    def time_out(*_):
        raise TimeoutError

    monkeypatch.setattr(fetches, "_first_and_slowest", lambda _: signal.raise_signal(signal.SIGUSR2))
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGUSR2, signal.signal(signal.SIGUSR2, time_out))
        with recorded(), pytest.raises(TimeoutError):
            train(batches(2))


def test_a_warning_from_a_hooked_function_names_its_caller(recorded):
    def places():
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            nn.utils.clip_grad_norm_((each for each in ()), 1)
        return [(warning.filename, warning.lineno) for warning in warned]

    bare = places()
    with recorded():
        network()(torch.ones(2, 4))
        assert places() == bare
    assert nn.utils.clip_grad.__dict__.get("warnings", warnings) is warnings
