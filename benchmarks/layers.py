"""How much of a step `--layers` accounts for, and how well it reads a planted layer.

python benchmarks/layers.py
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import unstall

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.networks import LanguageModel, ResNet18, fit

STEPS = 10
LEAST_ACCOUNTED = 0.9
PLANTED_MS, TOLERANCE = 5, 0.1


def spin(ms):
    until = time.perf_counter() + ms / 1000
    while time.perf_counter() < until:
        pass


class Spin(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        spin(PLANTED_MS)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        spin(PLANTED_MS)
        return gradient


class Planted(nn.Module):
    def forward(self, x):
        return Spin.apply(x)


def report_of(work, **options):
    with tempfile.TemporaryDirectory() as folder:
        with unstall.record(folder, **options) as run:
            work()
        return run.report()


def accounted(name, model, x):
    report = report_of(lambda: fit(model, x, STEPS), layers=True)
    profile = report.layer_profile
    passes = {"forward": profile.forward, "backward": profile.backward}
    for direction, each in passes.items():
        leaves = sum(getattr(layer, f"{direction}_ms") for layer in report.layers)
        print(
            f"{name:12}{direction:9} layers {each.accounted:6.1%} of {each.step_ms:5.1f} ms "
            f"(leaves alone {leaves / each.step_ms:.1%}); unprobed {each.unprobed_ms:5.1f} ms"
        )
    return all(each.accounted >= LEAST_ACCOUNTED for each in passes.values())


def planted():
    model = ResNet18()
    model.blocks.insert(4, Planted())
    report = report_of(lambda: fit(model, torch.rand(2, 3, 64, 64), STEPS), layers=True)
    layer = next(layer for layer in report.layers if layer.type == "Planted")
    print(f"planted {PLANTED_MS} ms: forward {layer.forward_ms:.2f} ms, backward {layer.backward_ms:.2f} ms")
    return all(abs(ms / PLANTED_MS - 1) <= TOLERANCE for ms in (layer.forward_ms, layer.backward_ms))


def main():
    torch.set_num_threads(1)
    results = [
        accounted("ResNet-18", ResNet18(), torch.rand(4, 3, 96, 96)),
        accounted("transformer", LanguageModel(256, 4, 2000), torch.randint(2000, (4, 128))),
        planted(),
    ]
    print(f"\nTargets: {'met' if all(results) else 'MISSED'}")
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
