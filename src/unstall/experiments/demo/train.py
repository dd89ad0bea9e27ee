"""Trains a small CNN to tell circles from squares and triangles in JPEG photos."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

EPOCHS = 3
SIDE = 64


class Photos(Dataset[tuple[Tensor, int]]):
    def __init__(self, folder: Path) -> None:
        self.files = sorted(folder.glob("*/*.jpg"))
        self.classes = sorted({file.parent.name for file in self.files})

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        file = self.files[index]
        image = Image.open(file).convert("RGB")
        image = image.resize((SIDE, SIDE), Image.Resampling.NEAREST)
        if torch.rand(1) < 0.5:
            image = ImageOps.mirror(image)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1), self.classes.index(file.parent.name)


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    photos = Photos(Path(__file__).parent / "photos")
    loader = DataLoader(photos, batch_size=16, shuffle=True)
    model = nn.Sequential(
        block(3, 16), block(16, 32), block(32, 32), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(32, 3)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for epoch in range(1, EPOCHS + 1):
        right = 0
        for images, labels in loader:
            scores = model(images / 255)
            loss = nn.functional.cross_entropy(scores, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            right += (scores.argmax(1) == labels).sum().item()
        print(f"epoch {epoch}: accuracy {right / len(photos):.0%}", flush=True)


if __name__ == "__main__":
    main()
