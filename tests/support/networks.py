"""AlexNet, ResNet-18 and a small language model, for the tests and benchmarks of `--layers`."""

import torch
from torch import nn


class AlexNet(nn.Module):
    def __init__(self):
        super().__init__()
        features = []
        for shape, pools in (
            ((3, 64, 11, 4, 2), True),
            ((64, 192, 5, 1, 2), True),
            ((192, 384, 3, 1, 1), False),
            ((384, 256, 3, 1, 1), False),
            ((256, 256, 3, 1, 1), True),
        ):
            features += [nn.Conv2d(*shape), nn.ReLU(inplace=True), *[nn.MaxPool2d(3, 2)] * pools]
        self.features = nn.Sequential(*features)
        self.classifier = nn.Sequential(
            *(nn.Dropout(), nn.Linear(9216, 4096), nn.ReLU(inplace=True)),
            *(nn.Dropout(), nn.Linear(4096, 4096), nn.ReLU(inplace=True)),
            nn.Linear(4096, 1000),
        )

    def forward(self, x):
        x = self.features(x)
        return self.classifier(x.view(x.size(0), 9216))


def normalised(inputs, outputs, kernel, stride):
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = normalised(inputs, outputs, 3, stride)
        self.conv2, self.bn2 = normalised(outputs, outputs, 3, 1)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = nn.Sequential(*normalised(inputs, outputs, 1, stride)) if stride > 1 else None

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x if self.downsample is None else self.downsample(x)
        return self.relu(y)


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        self.stem = nn.Sequential(*normalised(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
        self.blocks = nn.Sequential(*map(Residual, widths, widths[1:]))
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(512, 1000)

    def forward(self, x):
        return self.fc(self.pool(self.blocks(self.stem(x))).flatten(1))


class LanguageModel(nn.Module):
    def __init__(self, width=32, blocks=3, words=100, positions=128):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.positions = nn.Parameter(torch.zeros(positions, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(blocks)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, words, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids) + self.positions[: ids.shape[1]]
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.norm(x))
        return {"logits": logits, "loss": nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten())}


def fit(model, x, steps):
    """The same batch again and again, with a loss that is in no module unless the model has its own."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for _ in range(steps):
        y = model(x)
        loss = y["loss"] if isinstance(y, dict) else y.float().square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
