"""One training job, in the styles that GPU jobs are written in."""

import os
import tempfile

import torch
import torch.distributed as dist
from support.accelerator import DEVICE, IS_REAL, backend, new_graph
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

BATCHES, EPOCHS, ROWS, WIDTH = 15, 2, 16, 64
STYLES = {}
NEED_CUDA = ("compiled_into_graphs", "graphed_callable", "lightning", "transformers")


def style(function):
    STYLES[function.__name__] = function
    return function


def on_device(loader):
    for _ in range(EPOCHS):
        for batch in loader:
            yield [part.to(DEVICE, non_blocking=True) for part in batch]


def fit(model, batches, forward=None):
    optimizer = torch.optim.AdamW(model.parameters())
    for x, y in batches:
        loss = nn.functional.mse_loss((forward or model)(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()


@style
def plain(model, loader):
    fit(model, on_device(loader))


@style
def mixed_precision(model, loader):
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler(DEVICE)
    for x, y in on_device(loader):
        with torch.autocast(DEVICE):
            loss = nn.functional.mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@style
def recomputed(model, loader):
    class Recomputing(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], checkpoint(self[0], x, use_reentrant=False), use_reentrant=True)

    fit(Recomputing(model[:2], model[2:]), on_device(loader))


@style
def compiled(model, loader):
    fit(model, on_device(loader), torch.compile(model, backend="inductor" if IS_REAL else "aot_eager", fullgraph=True))


@style
def compiled_into_graphs(model, loader):
    fit(model, on_device(loader), torch.compile(model, mode="reduce-overhead", fullgraph=True))


@style
def graphed_callable(model, loader):
    fit(torch.cuda.make_graphed_callables(model, (torch.ones(ROWS, WIDTH, device=DEVICE),)), on_device(loader))


@style
def whole_step_in_a_graph(model, loader):
    optimizer, graph, stream = torch.optim.SGD(model.parameters(), 0.01), new_graph(), backend.Stream(DEVICE)
    inputs = torch.ones(2, ROWS, WIDTH, device=DEVICE)

    def step():
        nn.functional.mse_loss(model(inputs[0]), inputs[1]).backward()
        optimizer.step()

    stream.wait_stream(backend.current_stream())
    with backend.stream(stream):
        step()
    backend.synchronize()
    optimizer.zero_grad()
    with backend.stream(stream):
        graph.capture_begin()
        step()
        graph.capture_end()
    for x, y in on_device(loader):
        inputs[0].copy_(x), inputs[1].copy_(y)
        graph.replay()


@style
def copies_on_a_second_stream(model, loader):
    def ahead(batches, stream):
        while True:
            with backend.stream(stream):
                batch = next(batches, None)
            if batch is None:
                return
            backend.current_stream().wait_stream(stream)
            for part in batch:
                part.record_stream(backend.current_stream())
            yield batch

    fit(model, ahead(on_device(loader), backend.Stream(DEVICE)))


def start_group():
    """Of one rank. The test accelerator gets torch's stand-in for a backend."""
    if not IS_REAL:
        from torch.testing._internal.distributed import fake_pg

        dist.Backend.register_backend("fake", fake_pg._create_fake_pg, extended_api=True, devices=["cpu", DEVICE])
    dist.init_process_group("nccl" if IS_REAL else "fake", store=dist.HashStore(), rank=0, world_size=1)


@style
def ddp(model, loader):
    start_group()
    wrapped = nn.parallel.DistributedDataParallel(model)
    if not IS_REAL:
        wrapped.register_comm_hook(None, noop_hook)
    fit(wrapped, on_device(loader))
    dist.barrier()


@style
def fsdp(model, loader):
    from torch.distributed.fsdp import fully_shard

    start_group()
    fully_shard(model[0])
    fit(fully_shard(model), on_device(loader))


@style
def lightning(model, loader):
    import lightning

    class Wrapped(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, _):
            self.log("loss", loss := nn.functional.mse_loss(self.model(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    from lightning.pytorch.plugins.environments import LightningEnvironment

    options = {"logger": False, "enable_checkpointing": False, "plugins": [LightningEnvironment()]}
    lightning.Trainer(accelerator=DEVICE, devices=1, max_epochs=EPOCHS, **options).fit(Wrapped(), loader)


@style
def transformers(model, loader):
    from transformers import Trainer, TrainingArguments

    class WithLoss(nn.Sequential):
        def forward(self, x, labels):
            return {"loss": nn.functional.mse_loss(self[0](x), labels)}

    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(folder, num_train_epochs=EPOCHS, per_device_train_batch_size=ROWS, report_to=[])
        Trainer(WithLoss(model), settings, train_dataset=[{"x": x, "labels": y} for x, y in loader.dataset]).train()


def weights_after(style):
    os.environ.update(CUBLAS_WORKSPACE_CONFIG=":4096:8", NCCL_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
    torch._dynamo.reset()
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH)).to(DEVICE)
    rows = TensorDataset(*torch.randn(2, BATCHES * ROWS, WIDTH))
    try:
        STYLES[style](network, DataLoader(rows, ROWS, shuffle=True, num_workers=1, pin_memory=True))
        return [getattr(each, "full_tensor", each.detach)().tolist() for each in network.parameters()]
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
