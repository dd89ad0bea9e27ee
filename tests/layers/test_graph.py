"""`unstall export --format graph`."""

import re
from collections import namedtuple

import pytest
import torch
from support.cli import assert_one_sentence, in_process
from support.networks import AlexNet, LanguageModel, Residual, ResNet18, fit
from torch import nn
from torch.utils.checkpoint import checkpoint

from unstall.analysis.job import analyse
from unstall.report.exports import write_export
from unstall.sources.recorded.run import open_run

Node = namedtuple("Node", "kind forward backward activation parameters inputs")
PUBLISHED_BATCH = 256
# Activation and parameter bytes in the profiles that PipeDream's authors published (msr-fiddle/pipedream).
ALEXNET = """
    Input 154140672 0, Conv2d 198246400 93184, ReLU 198246400 0, MaxPool2d 47775744 0, Conv2d 143327232 1229568,
    ReLU 143327232 0, MaxPool2d 33226752 0, Conv2d 66453504 2655744, ReLU 66453504 0, Conv2d 44302336 3539968,
    ReLU 44302336 0, Conv2d 44302336 2360320, ReLU 44302336 0, MaxPool2d 9437184 0, View 9437184 0, Dropout 9437184 0,
    Linear 4194304 151011328, ReLU 4194304 0, Dropout 4194304 0, Linear 4194304 67125248, ReLU 4194304 0,
    Linear 1024000 16388000
"""
# For each residual block: its activations, then the parameters of each convolution and of a batch norm.
RESNET_BLOCKS = [
    (205520896, [147456, 147456], 512),
    (205520896, [147456, 147456], 512),
    (102760448, [294912, 589824, 32768], 1024),
    (102760448, [589824, 589824], 1024),
    (51380224, [1179648, 2359296, 131072], 2048),
    (51380224, [2359296, 2359296], 2048),
    (25690112, [4718592, 9437184, 524288], 4096),
    (25690112, [9437184, 9437184], 4096),
]


def published_resnet():
    yield "Input", 154140672, 0
    yield from (("Conv2d", 822083584, 37632), ("BatchNorm2d", 822083584, 512), ("ReLU", 822083584, 0))
    yield "MaxPool2d", 205520896, 0
    for size, convolutions, norm in RESNET_BLOCKS:
        for number, weights in enumerate(convolutions):
            yield from (("Conv2d", size, weights), ("BatchNorm2d", size, norm), *[("ReLU", size, 0)] * (number == 0))
        yield from (("Add", size, 0), ("ReLU", size, 0))
    yield from (("AdaptiveAvgPool2d", 524288, 0), ("View", 524288, 0), ("Linear", 1024000, 2052000))


def parse(text):
    """By position, as PipeDream's reader does. It also checks that there is one source, and no cycle."""
    nodes = {}
    for line in text.split("\n"):
        if line.startswith("\t"):
            source, target = (list(nodes).index(name) for name in line.strip().split(" -- "))
            assert source < target
            list(nodes.values())[target].inputs.append(source)
        else:
            name, description, costs = line.split(" -- ")
            values = [sum(map(float, cost.split("=")[1].strip("[]").split("; "))) for cost in costs.split(", ")]
            nodes[name] = Node(re.match(r"\w+", description)[0], *values, [])
    assert [node.kind.startswith("Input") for node in nodes.values()] == [not node.inputs for node in nodes.values()]
    return list(nodes.values())


@pytest.fixture
def exported(recorded):
    def export(model, x):
        with recorded(layers=True) as run:
            fit(model, x, 2)
        write_export(analyse(open_run(run.path)), "graph", run.path / "graph.txt")
        return parse((run.path / "graph.txt").read_text())

    return export


def scaled(nodes, batch):
    return [(node.kind, node.activation * PUBLISHED_BATCH / batch, node.parameters) for node in nodes]


def wiring(nodes):
    return [(node.kind, node.inputs) for node in nodes[1:]]


def test_alexnet_has_the_published_sizes(exported):
    nodes = exported(AlexNet(), torch.rand(1, 3, 224, 224))
    published = [(kind, int(size), int(weights)) for kind, size, weights in map(str.split, ALEXNET.split(","))]
    assert scaled(nodes, 1) == published
    assert [node.inputs for node in nodes[1:]] == [[number] for number in range(len(nodes) - 1)]
    assert all(node.forward > 0 and node.backward > 0 for node in nodes if node.parameters)


def test_resnet_has_the_published_sizes(exported):
    nodes = exported(ResNet18(), torch.rand(1, 3, 224, 224))
    assert scaled(nodes, 1) == list(published_resnet())
    assert sum(node.parameters for node in nodes) == 46_758_048
    assert sum(len(node.inputs) for node in nodes) == 77
    assert (nodes[10].kind, nodes[10].inputs) == ("Add", [4, 9])


def test_tied_and_bare_parameters_are_counted_once(exported):
    model = LanguageModel()
    nodes = exported(model, torch.ones(2, 5, dtype=torch.long))
    assert sum(node.parameters for node in nodes) == sum(parameter.nbytes for parameter in model.parameters())
    assert wiring(nodes)[:3] == [("Embedding", [0]), ("Add", [1]), ("MultiheadAttention", [2])]


def test_a_frozen_part_stays_connected(exported):
    model = nn.Sequential(Residual(2, 4).requires_grad_(False), nn.Conv2d(4, 1, 1))
    nodes = exported(model, torch.rand(2, 2, 4, 4))
    assert wiring(nodes)[5:] == [
        ("Conv2d", [0]),
        ("BatchNorm2d", [6]),
        ("Operations", [5, 7]),
        ("ReLU", [8]),
        ("Conv2d", [9]),
    ]
    assert sum(node.parameters for node in nodes) == 5 * 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_and_awkward_names(exported, reentrant):
    class InputScale(nn.Linear):
        def extra_repr(self):
            return "two\nlines -- and dashes"

    class Saving(nn.Sequential):
        def forward(self, x):
            return self[2](checkpoint(self[1], self[0](x), use_reentrant=reentrant) * 2)

    nodes = exported(Saving(InputScale(4, 4), nn.Tanh(), nn.Linear(4, 1)), torch.ones(2, 4))
    kinds = ["LayerInputScale", "Tanh", *["CheckpointFunction"] * reentrant, "Mul", "Linear"]
    assert wiring(nodes) == [(kind, [number]) for number, kind in enumerate(kinds)]


def test_the_command(recorded, tmp_path):
    runs = []
    for layers in (True, False):
        with recorded(layers=layers) as run:
            fit(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.ones(2, 4), 2)
        runs.append(run.path)

    def export(run, name="graph", out="graph.txt"):
        return in_process("export", run, "--format", name, "--out", out, cwd=tmp_path)

    assert export(runs[0]).returncode == 0
    assert wiring(parse((tmp_path / "graph.txt").read_text())) == [("Linear", [0]), ("ReLU", [1])]
    assert_one_sentence(export(runs[1]), "no layer graph", "--layers")
    assert_one_sentence(export(runs[0], name="dot"), "'dot'", "graph")
    assert_one_sentence(export(runs[0], out="missing/graph.txt"), "Cannot write")
