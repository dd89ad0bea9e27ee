import sys
import time

import torch
from parts import Reviews, tell, train
from torchdata.stateful_dataloader import StatefulDataLoader


def make_loader():
    return StatefulDataLoader(Reviews(48), 4, num_workers=2, worker_init_fn=lambda _: time.sleep(0.5))  # the loader


if sys.argv[1] == "save":
    loader = make_loader()
    batches = iter(loader)
    for _ in range(5):
        next(batches)
    torch.save(loader.state_dict(), "state.pt")
else:
    loader = make_loader()
    if sys.argv[1] != "fresh":
        if sys.argv[1] == "peek-then-resume":
            loader.state_dict()
        loader.load_state_dict(torch.load("state.pt", weights_only=False))
    tell(**train(loader, epochs=3))
