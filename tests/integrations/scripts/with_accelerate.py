import sys

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from parts import Feed, Model, Reviews, tell

case = sys.argv[1]
configuration = DataLoaderConfiguration(use_stateful_dataloader=case == "stateful")
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, dataloader_config=configuration)
dataset = Feed(64, read_s=0.01) if case == "dispatched" else Reviews(64)
loader = torch.utils.data.DataLoader(dataset, 4, num_workers=int(case == "dispatched"))  # the user's loader
if case == "indexed":
    next(iter(loader))
model = Model(0.01)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01), loader)
updates = batches = 0
for _ in range(2):
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch["x"])["loss"])
            optimizer.step()
            optimizer.zero_grad()
        updates, batches = updates + accelerator.sync_gradients, batches + 1
tell(updates=updates, batches=batches)
accelerator.end_training()
