"""Faults of the job as a whole: its start, its resumption and its evaluation."""

import time

import torch
from support.models import Model, sgd

from scenarios.kit import ROW, Options, Samples, scenario, stepper, train

_STARTED_EARLIER = []


@scenario("warmup")
def workers_that_take_seconds_to_start(options):
    def open_index(_):
        time.sleep(0 if options.fixed else 1.3)  # planted

    train(options.loader(Samples(60), num_workers=1, worker_init_fn=open_index), step_ms=20)


def _start_workers():
    loader = Options().loader(Samples(80, lambda _: time.sleep(0.008)), num_workers=1, persistent_workers=True)
    next(iter(loader))
    _STARTED_EARLIER.append(loader)


@scenario("input", prepare=_start_workers)
def workers_started_before_the_recording(options):
    train(options.loader(Samples(80)) if options.fixed else _STARTED_EARLIER.pop(), step_ms=10)


@scenario("skipped_batches", fix_names="sampler")
def resuming_by_reading_from_the_start(options):
    first, step = 60 * options.fixed, stepper(15)
    loader = options.loader(Samples(360, lambda _: time.sleep(0.002)), num_workers=1, sampler=range(4 * first, 360))
    for number, batch in enumerate(loader, first):  # planted
        if number >= 60:
            step(batch)


@scenario("evaluation", fix_names="5 times")
def evaluating_often_with_no_loader(options):
    model = Model(0.008)
    optimizer = sgd(model)
    for number in range(1, 41):
        model.train()(ROW).sum().backward()
        optimizer.step()
        if number % (40 if options.fixed else 8) == 0:
            with torch.no_grad():
                for _ in range(12):
                    model.eval()(ROW)  # planted


@scenario()
def acting_in_an_environment(options):
    model = Model(0.008)
    optimizer = sgd(model)
    for _ in range(4):
        with torch.no_grad():
            for _ in range(12):
                model(ROW)
        for _ in range(4):
            model(ROW).sum().backward()
            optimizer.step()


@scenario()
def setting_up_after_iter(options):
    batches = iter(options.loader(Samples(80)))
    time.sleep(1.1)  # a shorter one would be no finding even inside the loop
    train(batches, step_ms=20)
