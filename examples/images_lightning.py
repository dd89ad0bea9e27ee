"""Classifies JPEG photos with Lightning, with the usual augmentation and a validation pass after each epoch."""

import argparse
import random
import tempfile
from pathlib import Path

import lightning
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from torch import nn
from torch.utils.data import DataLoader, Dataset

CORNERS = (3, 4, 40)
SIDE = 64


def write_photos(folder, count):
    grain = np.random.default_rng(0).integers(0, 120, (384, 512, 3), dtype=np.uint8)
    for number in range(count):
        image, label = Image.fromarray(np.roll(grain, number, axis=1)), number % len(CORNERS)
        circle = (random.randint(200, 312), random.randint(160, 224), random.randint(90, 150))
        ImageDraw.Draw(image).regular_polygon(circle, CORNERS[label], random.randint(0, 30), fill="orange")
        image.save(folder / f"{number:04}-{label}.jpg", quality=90)
    return sorted(folder.glob("*.jpg"))


def augment(image):
    image = image.rotate(random.uniform(-15, 15), Image.Resampling.BICUBIC)
    image = ImageEnhance.Color(image).enhance(random.uniform(0.6, 1.4))
    if random.random() < 0.3:
        image = image.filter(ImageFilter.GaussianBlur(1))
    return ImageOps.mirror(image) if random.random() < 0.5 else image


class Photos(Dataset):
    def __init__(self, files, is_training, shrink_first):
        self.files, self.is_training, self.shrink_first = files, is_training, shrink_first

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = Image.open(self.files[index]).convert("RGB")
        if self.shrink_first:
            image = image.reduce(4)
        if self.is_training:
            image = augment(image)
        pixels = np.array(ImageOps.fit(image, (SIDE, SIDE), Image.Resampling.BILINEAR))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255, int(self.files[index].stem[-1])


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        widths = [(3, 24), (24, 48), (48, 64)]
        blocks = [(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2)) for a, b in widths]
        layers = [layer for block in blocks for layer in block]
        self.network = nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(64, len(CORNERS)))

    def training_step(self, batch, _):
        loss = nn.functional.cross_entropy(self.network(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, _):
        self.log("accuracy", (self.network(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--shrink-first", action="store_true", help="augment a small copy of each photo")
    arguments = parser.parse_args()

    lightning.seed_everything(0)
    torch.set_num_threads(1)
    files, workers = write_photos(folder, 384), arguments.workers
    training = DataLoader(Photos(files[:320], True, arguments.shrink_first), 16, shuffle=True, num_workers=workers)
    validation = DataLoader(Photos(files[320:], False, arguments.shrink_first), 16, num_workers=workers)
    trainer = lightning.Trainer(max_epochs=3, default_root_dir=folder, logger=False, enable_progress_bar=False)
    trainer.fit(Classifier(), training, validation)
    print(f"accuracy {trainer.callback_metrics['accuracy']:.0%} after {trainer.global_step} steps")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
