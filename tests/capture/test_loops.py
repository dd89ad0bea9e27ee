"""Steps, updates and buckets in the shapes that real loops take."""

import gc
import io
import itertools
import threading
import time

import pytest
import torch
from support.models import Model, batches, sgd, train
from torch import nn
from torch.utils.checkpoint import checkpoint

X = torch.ones(2, 4)


def plain(model, optimizer):
    loss = nn.MSELoss()
    for x in batches(6):
        loss(model(x), x).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()


def accumulation(model, optimizer):
    for number, x in enumerate(batches(6), 1):
        model(x).sum().backward()
        if number % 3 == 0:
            optimizer.step()


def accumulation_pulled_at_once(model, optimizer):
    iterator = iter(batches(6))
    while group := list(itertools.islice(iterator, 3)):
        for x in group:
            model(x).sum().backward()
        optimizer.step()


def micro_batches(model, optimizer):
    for x in batches(6):
        for part in x.chunk(2):
            model(part).sum().backward()
        optimizer.step()


def read_ahead(model, optimizer):
    iterator = iter(batches(6))
    x = next(iterator)
    while x is not None:
        following = next(iterator, None)
        model(x).sum().backward()
        optimizer.step()
        x = following


def closure(model, _):
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, lr=1e-3)
    for x in [X] * 6:

        def evaluate(x=x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            return loss

        optimizer.step(evaluate)


def two_optimizers(generator, optimizer):
    critic = Model()
    critic_optimizer = sgd(critic)
    for x in batches(6):
        (critic(x) - critic(generator(x).detach())).sum().backward()
        critic_optimizer.step()
        critic(generator(x)).sum().backward()
        optimizer.step()


def nested_optimizer(model, _):
    class Wrapping(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    optimizer = Wrapping(model.parameters(), lr=1e-6)
    for x in batches(6):
        model(x).sum().backward()
        optimizer.step()


def scaled(model, optimizer):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0)
    for x in batches(6):
        scaler.scale(model(x).sum()).backward()
        scaler.step(optimizer)
        scaler.update()


def evaluation(model, optimizer):
    for _ in range(2):
        train(batches(3), model)
        with torch.no_grad():
            for x in batches(2):
                for _ in range(3):  # as in generating text
                    x = model(x)


def teacher_and_student(model, optimizer):
    teacher = Model().eval()
    for x in batches(6):
        with torch.no_grad():
            target = teacher(x)
        (model(x) - target).sum().backward()
        optimizer.step()


def two_loaders(model, optimizer):
    for x, y in zip(batches(6), batches(6), strict=False):
        (model(x) - model(y)).sum().backward()
        optimizer.step()


def no_loader(model, optimizer):
    for number in range(3):
        if number % 2 == 0:
            with torch.no_grad():
                for _ in range(3):
                    model(X)
        for _ in range(2):
            model(X).sum().backward()
        optimizer.step()


def recurrent_with_no_loader(model, optimizer):
    for _ in range(6):
        state = X
        for _ in range(4):
            state = model(state)
        state.sum().backward()
        optimizer.step()


def loaded_once(model, optimizer):
    train(list(batches(3)), model, epochs=2)


def no_module_or_optimizer(*_):
    weight = torch.ones(4, requires_grad=True)
    for _ in range(6):
        (X @ weight).sum().backward()


def no_loader_or_optimizer(model, _):
    for _ in range(2):
        for _ in range(3):
            model.train()(X).sum().backward()
        with torch.no_grad():
            for _ in range(2):
                model.eval()(X)


def evaluation_with_no_loader_inside_an_epoch(model, optimizer):
    for number, x in enumerate(batches(6)):
        model.train()(x).sum().backward()
        optimizer.step()
        with torch.no_grad():
            for _ in range(2 * (number % 3 == 1)):
                model.eval()(X)


def acting_now_and_then(model, optimizer):
    target = Model()
    for number in range(6):
        if number % 2:
            model(X)
        with torch.no_grad():
            wanted = target(X)
        (model(X) - wanted).sum().backward()
        optimizer.step()


def activation_checkpointing(model, optimizer):
    for x in batches(6):
        checkpoint(model, x.requires_grad_(), use_reentrant=True).sum().backward()
        optimizer.step()


def on_another_thread(model, optimizer):
    thread = threading.Thread(target=plain, args=(model, optimizer))
    thread.start()
    thread.join()


def no_model(*_):
    for _ in batches(6):
        pass


@pytest.mark.parametrize(
    ("loop", "train_steps", "eval_steps", "updates", "pulls"),
    [
        (plain, 6, 0, 6, 6),
        (accumulation, 6, 0, 2, 6),
        (accumulation_pulled_at_once, 6, 0, 2, 6),
        (micro_batches, 6, 0, 6, 6),
        (read_ahead, 6, 0, 6, 6),
        (closure, 6, 0, 6, 0),
        (two_optimizers, 6, 0, 12, 6),
        (nested_optimizer, 6, 0, 6, 6),
        (scaled, 6, 0, 6, 6),
        (evaluation, 6, 4, 6, 10),
        (teacher_and_student, 6, 0, 6, 6),
        (two_loaders, 6, 0, 6, 12),
        (no_loader, 6, 6, 3, 0),
        (recurrent_with_no_loader, 6, 0, 6, 0),
        (loaded_once, 6, 0, 6, 3),
        (no_module_or_optimizer, 6, 0, 0, 0),
        (no_loader_or_optimizer, 6, 4, 0, 0),
        (evaluation_with_no_loader_inside_an_epoch, 6, 4, 6, 6),
        (acting_now_and_then, 6, 0, 6, 0),
        (activation_checkpointing, 6, 0, 6, 6),
        (on_another_thread, 6, 0, 6, 6),
        (no_model, 6, 0, 0, 6),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_counts(recorded, loop, train_steps, eval_steps, updates, pulls):
    with recorded() as run:
        model = Model()
        loop(model, sgd(model))
    report = run.summary
    assert (report.train_steps, report.eval_steps, report.updates, report.pulls) == (
        train_steps,
        eval_steps,
        updates,
        pulls,
    )
    assert sum(report.ledger.values()) == pytest.approx(report.loop_s)


def test_an_optimizer_and_scheduler_made_before_recording_are_seen(recorded):
    model = Model()
    optimizer = sgd(model)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with recorded() as run:
        plain(model, optimizer)
    assert run.summary.updates == 6


def test_a_closures_work_is_not_the_optimizers(recorded):
    model = Model(forward_s=0.03, backward_s=0.06)
    optimizer = sgd(model)
    with recorded() as run:
        for x in batches(4):
            optimizer.step(closure=lambda x=x: model(x).sum().backward())
    ledger = run.summary.ledger
    assert ledger["forward"] >= 0.12
    assert ledger["backward"] >= 0.24
    assert ledger["optimizer"] < 0.1


def test_checkpoints_collections_and_logging_have_their_buckets_and_lines(recorded):
    class SlowFile(io.BytesIO):
        def flush(self):
            time.sleep(0.05)

    model = Model()
    with recorded() as run:
        for x in batches(4):
            model(x).sum().backward()
            torch.save(model.state_dict(), SlowFile())
            gc.collect()
            time.sleep(0.06)
    report = run.summary
    assert report.lost["checkpoint"] >= 0.2
    assert report.lost["other"] >= 0.24
    assert {bucket: report.lines[bucket][0].where.source for bucket in ("checkpoint", "gc", "other")} == {
        "checkpoint": "time.sleep(0.05)",
        "gc": "gc.collect()",
        "other": "time.sleep(0.06)",
    }


def test_a_transform_that_is_a_module_is_not_forward(recorded):
    transform = Model(forward_s=0.03)
    with recorded() as run:
        train(batches(5, collate_fn=lambda rows: transform(torch.stack(rows)).detach()))
    assert run.summary.steps == 5
    assert run.summary.ledger["input"] >= 0.12 > run.summary.ledger["forward"]


def test_a_report_tells_of_the_threads_that_it_leaves_out(recorded):
    both = threading.Barrier(2)

    def loop(steps):
        model = Model()
        optimizer = sgd(model)
        for x in batches(steps):
            model(x).sum().backward()
            optimizer.step()
        both.wait()

    with recorded() as run:
        (thread := threading.Thread(target=loop, args=(3,))).start()
        loop(6)
        thread.join()
    assert run.summary.train_steps == 6
    assert [note for note in run.summary.notes if "thread" in note] == [
        "1 other thread also trained (3 steps), left out."
    ]


def test_a_report_warns_that_lines_on_cpu_are_less_sure_outside_the_main_thread(recorded):
    def loop():
        model = Model()
        for x in batches(6):
            sum(range(5_000_000))
            model(x).sum().backward()

    with recorded() as outside:
        (thread := threading.Thread(target=loop)).start()
        thread.join()
    with recorded() as inside:
        loop()
    warns = [any("outside the main thread" in note for note in run.summary.notes) for run in (outside, inside)]
    assert warns == [True, False]
