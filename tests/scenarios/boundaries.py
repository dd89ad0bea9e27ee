"""Faults where epochs begin and end."""

import functools
import threading
import time

import torch

from scenarios.kit import ROW, Samples, Stream, scenario, stepper, train


@scenario("worker_startup", whatif=["persistent_workers=True", "num_workers=0"])
def archive_opened_at_the_first_sample(options):
    @functools.cache
    def archive():
        time.sleep(0.3)  # planted

    rows = Samples(60, lambda _: archive())
    train(options.loader(rows, num_workers=2, persistent_workers=options.fixed), step_ms=8, epochs=5)


@scenario("worker_startup", whatif=["persistent_workers=True", "num_workers=2"])
def many_workers_for_short_epochs(options):
    train(options.loader(Samples(32), num_workers=6, persistent_workers=options.fixed), step_ms=8, epochs=8)


@scenario("worker_startup", whatif=["persistent_workers=True"])
def loader_made_anew_for_each_epoch(options):
    def connect(_):
        time.sleep(0.25)  # planted

    def make():
        return options.loader(Samples(60), num_workers=1, worker_init_fn=connect, persistent_workers=options.fixed)

    step, once = stepper(8), make()
    for _ in range(5):
        for batch in once if options.fixed else make():
            step(batch)


@scenario("epoch_refill", whatif=["num_workers=4"])
def shards_listed_before_each_epoch(options):
    def read(worker, workers):
        time.sleep(0 if options.fixed else 0.3)  # planted
        yield from [ROW] * (80 // workers)

    train(options.loader(Stream(read), num_workers=2, persistent_workers=True), step_ms=8, epochs=4)


@scenario("epoch_refill", whatif=["prefetch_factor=8"])
def slow_batches_in_short_epochs(options):
    def read(_):
        time.sleep(0.04)  # planted

    length, epochs = (64 * 6, 1) if options.fixed else (64, 6)
    train(options.loader(Samples(length, read), num_workers=8, persistent_workers=True), step_ms=22, epochs=epochs)


@scenario("epoch_tail", whatif=["persistent_workers=True"])
def stream_flushing_when_it_ends(options):
    def read(worker, workers):
        yield from [ROW] * (60 // workers)
        time.sleep(0 if options.fixed else 2.2)  # planted

    train(options.loader(Stream(read), num_workers=1), step_ms=8, epochs=2)


@scenario("epoch_tail", whatif=["persistent_workers=True"])
def worker_waiting_for_its_thread_to_exit(options):
    def start(_):
        threading.Thread(target=time.sleep, args=(2.4,), daemon=options.fixed).start()

    train(options.loader(Samples(48), num_workers=1, worker_init_fn=start), step_ms=8, epochs=2)


@scenario("iterator_per_step")
def shuffled_again_for_every_batch(options):
    loader, step = options.loader(Samples(600_000), shuffle=True), stepper(5)
    batches = iter(loader)
    for _ in range(30):
        step(next(batches if options.fixed else iter(loader)))  # planted


@scenario("iterator_per_step")
def loop_that_breaks_after_one_batch(options):
    loader = options.loader(Samples(400, lambda _: time.sleep(0.004)), num_workers=2, persistent_workers=True)
    step = stepper(10)
    for _ in range(1 if options.fixed else 40):
        for number, batch in enumerate(loader, 1):  # planted
            step(batch)
            if number == (40 if options.fixed else 1):
                break


@scenario("worker_startup")
def stream_that_connects_once_in_each_worker(options):
    @functools.cache
    def connection():
        time.sleep(0.3)  # planted

    def read(worker, workers):
        connection()
        yield from [ROW] * (60 // workers)

    train(options.loader(Stream(read), num_workers=1, persistent_workers=options.fixed), step_ms=8, epochs=4)


@scenario("epoch_refill", whatif=["persistent_workers=True"])
def shuffle_buffer_in_workers_that_do_not_persist(options):
    def read(worker, workers):
        buffer = []
        for _ in range(320):
            time.sleep(0.003)  # planted
            buffer.append(ROW)
            if len(buffer) > (2 if options.fixed else 300):
                yield buffer.pop()
        yield from buffer

    train(options.loader(Stream(read), num_workers=1), step_ms=12, epochs=2)


@scenario("epoch_refill")
def short_validation_read_up_to_its_length(options):
    def read(_):
        time.sleep(0 if options.fixed else 0.02)  # planted

    step, model = stepper(10), torch.nn.Linear(4, 4)
    batches, held_out = (
        options.loader(Samples(40)),
        options.loader(Samples(8, read), num_workers=2, persistent_workers=True),
    )
    for _ in range(6):
        for batch in batches:
            step(batch)
        with torch.no_grad():
            for _, batch in zip(range(len(held_out)), held_out, strict=False):
                model(batch)
