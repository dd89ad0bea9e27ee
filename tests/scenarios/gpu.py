"""ResNet-18 on a real GPU, with one fault or none. `benchmarks/accuracy.py --gpu` runs these, given 12 cores."""

import functools
import io

import numpy as np
import torch
from PIL import Image
from support.networks import ResNet18

from scenarios.kit import Samples, counting, scenario

GPU_SCENARIOS = {}
BATCH, SIDE = 128, 224
PIXELS = torch.randint(256, (3, SIDE, SIDE), dtype=torch.uint8)
FED = {"batch_size": BATCH, "num_workers": 4, "pin_memory": True, "persistent_workers": True}


@functools.cache
def warm_model():
    model = ResNet18().cuda()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)

    def step(pixels):
        loss = model(pixels / 255).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    for _ in range(3):
        step(PIXELS.expand(BATCH, -1, -1, -1).contiguous().cuda()).item()
    return model, step


def on_gpu(*causes, whatif=()):
    return scenario(*causes, whatif=whatif, prepare=warm_model, among=GPU_SCENARIOS)


def train(batches, epochs=1, after_step=lambda number, loss: None, send=lambda x: x.cuda(non_blocking=True)):
    step = warm_model()[1]
    for _ in range(epochs):
        for number, batch in enumerate(batches, 1):
            after_step(number, step(send(batch)))
    torch.cuda.synchronize()


def decoded(steps):
    return Samples(steps * BATCH, lambda _: PIXELS)


def photos(steps):
    jpeg = io.BytesIO()
    Image.effect_noise((320, 320), 10).convert("RGB").save(jpeg, "JPEG")

    def read(_):
        picture = Image.open(io.BytesIO(jpeg.getvalue())).crop((0, 0, SIDE, SIDE))
        return torch.from_numpy(np.array(picture)).permute(2, 0, 1)

    return Samples(steps * BATCH, read)


@on_gpu(whatif=["num_workers=8"])
def well_fed(options):
    train(options.loader(decoded(160), **FED))


@on_gpu()
def reading_the_loss_and_little_else(options):
    train(options.loader(decoded(160), **FED), after_step=lambda _, loss: loss.item())


@on_gpu()
def loop_code_that_the_queue_hides(options):
    train(options.loader(decoded(160), **FED), after_step=lambda *_: sum(counting(8)))


@on_gpu("host_sync")
def loop_code_after_reading_the_loss(options):
    def log(_, loss):
        if not options.fixed:
            loss.item()  # planted
        sum(counting(8))

    train(options.loader(decoded(160), **FED), after_step=log)


@on_gpu("transfer")
def floats_from_pageable_memory(options):
    floats = PIXELS.float().expand(BATCH, -1, -1, -1).contiguous()
    batch = floats.pin_memory() if options.fixed else floats

    def send(_):
        return batch.to("cuda", non_blocking=options.fixed)  # planted

    train(options.loader(Samples(640)), send=send)


@on_gpu("no_workers", whatif=["num_workers=2", "num_workers=8"])
def decoding_in_the_main_process(options):
    train(options.loader(photos(60), batch_size=BATCH, num_workers=8 * options.fixed, pin_memory=True))


@on_gpu("sample_cpu", whatif=["num_workers=8"])
def decoding_in_one_worker(options):
    train(options.loader(photos(60), **{**FED, "num_workers": 8 if options.fixed else 1}))


@on_gpu("worker_startup", whatif=["persistent_workers=True"])
def short_epochs(options):
    train(options.loader(decoded(10), **{**FED, "persistent_workers": options.fixed}), epochs=12)


@on_gpu("checkpoint")
def saving_the_model_often(options):
    def save(number, _):
        if number % 4 == 0 and not options.fixed:
            torch.save(warm_model()[0].state_dict(), io.BytesIO())  # planted

    train(options.loader(decoded(120), **FED), after_step=save)
