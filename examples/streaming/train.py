"""Two ranks train on three interleaved MosaicML Streaming loaders. `run.py` starts it."""

import argparse
import time

import numpy as np
import torch
from streaming import StreamingDataLoader, StreamingDataset

BATCH_SIZE = 8
DEVICE_S = 0.05

# This operator stands in for a GPU's kernels, which leave the host's cores free.
OPERATORS = torch.library.Library("example", "DEF")
OPERATORS.define("work(float seconds) -> ()")
OPERATORS.impl("work", lambda seconds: time.sleep(seconds), "CompositeExplicitAutograd")


class Model(torch.nn.Linear):
    def forward(self, inputs):
        torch.ops.example.work(DEVICE_S)
        return super().forward(inputs)


def collate(samples):
    return np.array([list(sample["text"][:16]) for sample in samples], np.float32) / 255


def make_loader(source, arguments):
    dataset = StreamingDataset(
        remote=f"s3://corpus/{source}",
        local=f"{arguments.cache}/{source}",
        batch_size=BATCH_SIZE,
        predownload=88,
        cache_limit=arguments.cache_limit,
    )
    return StreamingDataLoader(dataset, BATCH_SIZE, num_workers=2, persistent_workers=True, collate_fn=collate)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--cache", required=True)
    parser.add_argument("--cache-limit", required=True)
    parser.add_argument("--epochs", type=int, default=6)
    arguments = parser.parse_args()

    torch.distributed.init_process_group("gloo")
    loaders = [make_loader(source, arguments) for source in ("books", "web", "code")]
    model = torch.nn.parallel.DistributedDataParallel(Model(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(arguments.epochs):
        for batches in zip(*loaders, strict=True):
            optimizer.zero_grad()
            model(torch.from_numpy(np.concatenate(batches))).square().mean().backward()
            optimizer.step()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
