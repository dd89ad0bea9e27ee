"""Faults in how batches are fetched and handed over."""

import hashlib
import os
import select
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from support.models import Model, sgd

import unstall
from scenarios.kit import ROW, Samples, Stream, counting, scenario, train
from unstall.pipeline import Prefetch


@scenario("no_workers", whatif=["num_workers=1", "num_workers=4"])
def blocking_reads_in_the_main_process(options):
    def read(_):
        threading.Event().wait(0.006)  # planted

    train(options.loader(Samples(200, read), num_workers=4 * options.fixed), step_ms=12)


@scenario("no_workers", whatif=["num_workers=1", "num_workers=2"])
def stream_parsed_in_the_main_process(options):
    def read(worker, workers):
        for _ in range(worker, 240, workers):
            sum(counting(3))  # planted
            yield ROW

    train(options.loader(Stream(read), num_workers=2 * options.fixed), step_ms=20)


@scenario("sample_cpu", whatif=["num_workers=0", "num_workers=2", "num_workers=6"])
def python_tokenizer_in_one_worker(options):
    def read(_):
        sum(counting(0.5))
        sum(counting(0 if options.fixed else 8))  # planted

    train(options.loader(Samples(200, read), num_workers=1), step_ms=8)


@scenario("sample_cpu", whatif=["num_workers=2", "prefetch_factor=8"])
def hashing_in_more_workers_than_cores(options):
    def read(_):
        hashlib.pbkdf2_hmac("sha256", b"", b"", 1 if options.fixed else 60_000)  # planted

    train(options.loader(Samples(160, read), num_workers=6), step_ms=2)


@scenario("sample_io", whatif=["num_workers=1", "num_workers=3", "num_workers=8"])
def stream_waiting_on_a_descriptor(options):
    def read(worker, workers):
        for _ in range(worker, 288, workers):
            select.select([], [], [], 0.012)  # planted
            yield ROW

    train(options.loader(Stream(read), num_workers=8 if options.fixed else 2), step_ms=6)


@scenario("collate", whatif=["num_workers=2"])
def padding_element_by_element(options):
    def pad(rows):
        padded = torch.zeros(len(rows), 1500)
        for row in range(0 if options.fixed else len(rows)):
            [padded[row].__setitem__(column, 1.0) for column in range(1500)]  # planted
        return padded

    train(options.loader(Samples(160), num_workers=1, collate_fn=pad), step_ms=6)


@scenario("collate")
def collate_calling_a_service(options):
    def look_up(rows):
        time.sleep(0 if options.fixed else 0.06)  # planted
        return torch.stack(rows)

    train(options.loader(Samples(200), num_workers=2, collate_fn=look_up), step_ms=8)


@scenario("sampler", whatif=["num_workers=0"])
def sampler_asking_a_database(options):
    class Curriculum:
        def __iter__(self):
            for number in range(60):
                if number % 5 == 0 and not options.fixed:
                    time.sleep(0.1)  # planted
                yield [number]

    train(options.loader(Samples(60), batch_sampler=Curriculum(), num_workers=2), step_ms=8)


@scenario("sampler")
def sampler_weighing_before_each_epoch(options):
    class Balanced:
        def __iter__(self):
            sum(counting(0 if options.fixed else 300))  # planted
            return iter(range(60))

    train(options.loader(Samples(60), sampler=Balanced()), step_ms=8, epochs=4)


@scenario("handoff", whatif=["num_workers=0"])
def very_large_batches(options):
    video = torch.ones(10 if options.fixed else 2_000_000)
    train(options.loader(Samples(240, lambda _: video), num_workers=2), step_ms=5)


@scenario("handoff", whatif=["num_workers=0", "num_workers=4"])
def a_tensor_for_each_box(options):
    def collate(rows):
        return torch.stack(rows) if options.fixed else [{"box": row.clone(), "mask": row.clone()} for row in rows]

    train(options.loader(Samples(40 * 40), batch_size=40, num_workers=2, collate_fn=collate), step_ms=8)


@scenario("handoff")
def batches_of_python_objects(options):
    records = np.ones(10) if options.fixed else [str(n) for n in range(300_000)]
    train(options.loader(Samples(200), num_workers=2, collate_fn=lambda _: records), step_ms=8)


@scenario("row_overhead")
def table_read_as_dictionaries(options):
    table = np.ones((40_000, 6), dtype=np.float32)
    rows = Samples(len(table), lambda index: {"x": table[index, :5], "y": table[index, 5]})
    whole = {"batch_size": None, "sampler": np.arange(len(table)).reshape(-1, 2000)}
    train(options.loader(rows, **(whole if options.fixed else {"batch_size": 2000})), step_ms=2, epochs=6)


@scenario("slow_outliers", whatif=["in_order=False", "prefetch_factor=12", "num_workers=8"])
def a_few_cold_files(options):
    def read(index):
        time.sleep(0.0005)
        time.sleep(0.4 if index % 113 == 70 else 0)  # planted

    train(options.loader(Samples(480, read), num_workers=3, in_order=not options.fixed), step_ms=8)


@scenario("slow_outliers", whatif=["prefetch_factor=32"])
def stream_opening_its_next_shard(options):
    def read(worker, workers):
        for number in range(480 // workers):
            if number % 80 == 79:
                time.sleep(0.25)  # planted
            yield ROW

    train(options.loader(Stream(read), num_workers=1, prefetch_factor=32 if options.fixed else 2), step_ms=14)


@scenario("idle_workers", whatif=["num_workers=2", "num_workers=6"])
def one_shard_much_larger(options):
    def read(worker, workers):
        for length in ([96] * 3 if options.fixed else [248, 20, 20])[worker::workers]:
            for _ in range(length):
                time.sleep(0.006)
                yield ROW

    train(options.loader(Stream(read), num_workers=3), step_ms=7)


def _compute(_):
    sum(counting(5))


@scenario("cpu_contention", fix_names="affinity")
def whole_process_pinned(options):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores if options.fixed else [min(cores)])
    try:
        train(options.loader(Samples(320, _compute), num_workers=2), step_ms=13)
    finally:
        os.sched_setaffinity(0, cores)


def _on_one_core():
    """So that the job takes as long on any machine, and leaves the other cores to the other tests."""
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])


@scenario("cpu_contention", fix_names="processes", prepare=_on_one_core)
def busy_neighbours(options):
    count = 0 if options.fixed else 2
    neighbours = [subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) for _ in range(count)]
    try:
        train(options.loader(Samples(120, _compute), num_workers=1), step_ms=26)
    finally:
        for neighbour in neighbours:
            neighbour.kill()
            neighbour.wait()


@scenario("cpu_contention", fix_names="OMP_NUM_THREADS")
def thread_pool_in_each_worker(options):
    square = torch.ones(96, 96)

    def read(_):
        for _ in range(60):
            square @ square

    def start(_):
        torch.set_num_threads(1 if options.fixed else 2 * os.cpu_count())

    train(options.loader(Samples(400, read), num_workers=2, worker_init_fn=start), step_ms=5)


@scenario("sample_io", whatif=["num_workers=4"])
def downloads_on_a_pool_of_threads(options):
    def read(_):
        with ThreadPoolExecutor(2) as pool:
            pool.submit(time.sleep, 0.001 if options.fixed else 0.01).result()  # planted

    train(options.loader(Samples(160, read), num_workers=1), step_ms=8)


@scenario("loop_code", "sample_io")
def slow_logging_and_slower_reads(options):
    def read(_):
        time.sleep(0 if options.fixed else 0.012)

    def log(number):
        time.sleep(0.8 if number % 20 == 0 and not options.fixed else 0)  # planted

    train(options.loader(Samples(160, read), num_workers=1), step_ms=15, after_step=log)


@scenario("sample_io", whatif=["num_workers=4"])
def slow_loader_inside_a_packer(options):
    def read(_):
        time.sleep(0.008)  # planted

    def packed(batches):
        yield from zip(*[iter(batches)] * 2, strict=True)

    train(
        unstall.batches(packed(options.loader(Samples(160, read), num_workers=6 if options.fixed else 1))), step_ms=15
    )


@scenario("sample_io")
def slow_loader_behind_a_prefetching_thread(options):
    def read(_):
        time.sleep(0 if options.fixed else 0.04)  # planted

    train(Prefetch(options.loader(Samples(64, read))), step_ms=10)


@scenario("sample_cpu")
def decoding_in_another_program(options):
    decoder = [sys.executable, "-S", "-c", "sum(range(3_000_000))"]

    def read(_):
        if not options.fixed:
            subprocess.run(decoder, check=True)  # planted

    train(options.loader(Samples(24, read), batch_size=1, num_workers=1), step_ms=4)


@scenario("padding_waste", fix_names="its longest sequence")
def padding_to_the_models_limit(options):
    def pad(rows):
        mask = torch.arange(32 if options.fixed else 128).expand(len(rows), -1) < 32
        return {"input_ids": mask.long(), "attention_mask": mask}

    model = Model()
    optimizer = sgd(model)
    for batch in options.loader(Samples(160), collate_fn=pad):
        model.forward_s = batch["input_ids"].numel() * 40e-6
        model(ROW).sum().backward()
        optimizer.step()
