"""Jobs that look like faulty ones, and lose next to nothing."""

import io
import threading
import time

import numpy as np
import torch

from scenarios.kit import ROW, Samples, Stream, counting, scenario, train


@scenario(whatif=["num_workers=0", "num_workers=1"])
def slow_reads_that_workers_hide(options):
    train(options.loader(Samples(120, lambda _: time.sleep(0.015)), num_workers=4), step_ms=50)


@scenario(whatif=["prefetch_factor=1"])
def outliers_that_prefetch_hides(options):
    rows = Samples(120, lambda index: time.sleep(0.15 if index % 40 == 30 else 0))
    train(options.loader(rows, num_workers=2, prefetch_factor=4), step_ms=50)


@scenario()
def workers_that_start_slowly_once(options):
    loader = options.loader(
        Samples(40), num_workers=2, worker_init_fn=lambda _: time.sleep(0.6), persistent_workers=True
    )
    train(loader, step_ms=50, epochs=3)


@scenario(whatif=["num_workers=1"])
def uneven_shards_that_keep_up(options):
    def read(worker, workers):
        yield from [ROW] * sum([100, 12, 0][worker::workers])

    train(options.loader(Stream(read), num_workers=3), step_ms=50)


@scenario(whatif=["num_workers=2"])
def cheap_samples_without_workers(options):
    train(options.loader(Samples(120, lambda _: sum(counting(0.1)))), step_ms=40)


@scenario()
def rare_saves_and_a_sleeping_thread(options):
    done = threading.Event()
    thread = threading.Thread(target=lambda: any(iter(lambda: done.wait(0.005), True)))
    thread.start()
    try:
        train(options.loader(Samples(120)), step_ms=40, after_step=lambda n: n % 15 or torch.save(ROW, io.BytesIO()))
    finally:
        done.set()
        thread.join()


@scenario()
def a_costly_loss_and_an_update_by_hand(options):
    class Attention(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) @ self.weight / np.sqrt(4)

    model, batch = Attention(700, 700), torch.ones(200, 700)
    for _ in range(40):
        model.zero_grad()
        scores = model(batch)
        (scores @ model.weight).logsumexp(1).mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 1e-6 * parameter.grad.tanh() / (parameter.grad.abs().sqrt() + 1)
