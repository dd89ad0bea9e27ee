import sys
import time

import lightning
import torch
from lightning.pytorch.utilities import CombinedLoader
from parts import Feed, HeldOut, Model, Reviews, Tweets, tell
from torch.utils.data import DataLoader

case = sys.argv[1]


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model(0.005)
        self.batches = self.held_out = 0

    def training_step(self, batch, _):
        self.batches += 1
        return sum(self.model(part["x"])["loss"] for part in (batch if case == "combined" else [batch]))

    def validation_step(self, batch, _):
        self.held_out += 1
        self.log("loss", self.model(batch["x"])["loss"])

    def configure_optimizers(self):
        return (torch.optim.LBFGS if case == "lbfgs" else torch.optim.SGD)(self.parameters(), lr=0.01)

    def train_dataloader(self):
        if case == "combined":
            return CombinedLoader([DataLoader(Reviews(48), 4), DataLoader(Tweets(16), 4)], "max_size_cycle")
        if case == "reloaded":
            return DataLoader(Reviews(48), 4, num_workers=1, worker_init_fn=lambda _: time.sleep(1))
        return DataLoader(Feed(48) if case == "unsized" else Reviews(48), 4)  # the training loader

    def val_dataloader(self):
        return DataLoader(HeldOut(12), 4)


task = Task()
trainer = lightning.Trainer(
    accelerator="cpu",
    max_epochs=3,
    accumulate_grad_batches=5 if case == "accumulated" else 1,
    reload_dataloaders_every_n_epochs=int(case == "reloaded"),
    **{"devices": 2, "strategy": "ddp"} if case == "ddp" else {},
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(task)
if trainer.is_global_zero:
    tell(updates=trainer.global_step, batches=task.batches, held_out=task.held_out)
