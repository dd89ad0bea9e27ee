"""Faults in the loop and in the interpreter."""

import gc
import io
import pickle
import threading
import time

import numpy as np
import torch
from support.models import Model, sgd, work
from support.models import train as train_model

from scenarios.kit import ROW, Samples, counting, scenario, stepper, train


@scenario("loop_code", whatif=["num_workers=2"])
def metrics_over_the_whole_history(options):
    def log(number):
        sum(counting(0 if options.fixed else number / 2))  # planted

    train(options.loader(Samples(240)), step_ms=6, after_step=log)


@scenario("loop_code")
def hand_written_batches(options):
    def get_batch():
        time.sleep(0 if options.fixed else 0.015)  # planted

    step = stepper(6)
    for _ in range(50):
        step(get_batch())


@scenario("loop_code", fix_names="Prefetch")
def reading_between_forward_and_backward(options):
    def get_batch():
        time.sleep(0 if options.fixed else 0.015)  # planted
        return ROW

    model, batch = Model(0.006), ROW
    optimizer = sgd(model)
    for _ in range(40):
        loss = model(batch).sum()
        batch = get_batch()
        loss.backward()
        optimizer.step()


@scenario("loop_code")
def augmenting_with_a_module(options):
    noise = torch.rand(10 if options.fixed else 200_000)

    class Jitter(torch.nn.Module):
        def forward(self, x):
            return x + noise.sort().values[0]  # planted

    train(map(Jitter(), options.loader(Samples(160))), step_ms=6)


@scenario("step_code")
def sorting_with_numpy_in_forward(options):
    keys = np.random.default_rng(0).random(10 if options.fixed else 150_000)

    class Ranking(Model):
        def forward(self, x):
            np.sort(keys, kind="stable")  # planted
            return super().forward(x)

    train_model(options.loader(Samples(160)), Ranking(0.006))


@scenario("shape_warmup")
def a_plan_for_each_new_shape(options):
    planned = set()

    class Planning(Model):
        def forward(self, x):
            work(0 if options.fixed or x.shape in planned else 0.06)
            planned.add(x.shape)
            return super().forward(x)

    train_model((torch.ones(1 + number * 7 % 10, 4) for number in range(50)), Planning(0.006))


@scenario("debug_mode")
def anomaly_detection_left_on(options):
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(20)))
    with torch.autograd.set_detect_anomaly(not options.fixed):  # planted
        train_model(options.loader(Samples(160)), torch.nn.Sequential(Model(0.006), model))


@scenario("checkpoint")
def saving_often(options):
    state = torch.ones(12_000_000)

    def save(number):
        if number % 2 == 0 and not options.fixed:
            torch.save(state, io.BytesIO())  # planted

    train(options.loader(Samples(160)), step_ms=6, after_step=save)


@scenario("checkpoint")
def pickling_the_replay_buffer(options):
    buffer = [(number, float(number)) for number in range(300_000)]

    def save(number):
        if number % 4 == 0 and not options.fixed:
            pickle.dump(buffer, io.BytesIO())  # planted

    train(options.loader(Samples(200)), step_ms=6, after_step=save)


@scenario("gc")
def collections_set_off_by_allocation(options):
    kept = [0] * 4_000_000  # each full collection walks it
    thresholds = gc.get_threshold()
    gc.set_threshold(0 if options.fixed else 700, 2, 2)

    def remember(_):
        kept[-10_000:] = [[] for _ in range(10_000)]

    try:
        train(options.loader(Samples(160)), step_ms=15, after_step=remember)
    finally:
        gc.set_threshold(*thresholds)


@scenario("gil_contention")
def statistics_on_a_background_thread(options):
    done = threading.Event()

    def compute():
        while not options.fixed and not done.is_set():
            sum(counting(1))  # planted

    thread = threading.Thread(target=compute)
    thread.start()
    try:
        train(options.loader(Samples(80)), step_ms=6)
    finally:
        done.set()
        thread.join()


def _load_the_compiler():
    torch.compile(lambda x: x.sum(), backend="aot_eager")(torch.ones(1, requires_grad=True)).backward()


@scenario("recompile", prepare=_load_the_compiler)
def a_new_shape_every_few_steps(options):
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4)))
    compiled, step = torch.compile(lambda x: model(x).sum(), backend="aot_eager", dynamic=False), stepper(8)
    for number in range(70):
        compiled(torch.ones(2 if options.fixed else 2 + number // 10, 4)).backward()  # planted
        step()
