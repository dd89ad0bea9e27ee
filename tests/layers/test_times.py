"""Each layer's times. Costs are planted on an injected clock, so they are read exactly."""

import pytest
import torch
from support.networks import LanguageModel, fit
from torch import nn
from torch.utils.checkpoint import checkpoint

import unstall
from unstall.capture.layers import step

X = torch.ones(2, 4)


class Clock:
    ns = 0

    def spend(self, ms):
        self.ns += ms * 10**6


clock = Clock()


@pytest.fixture(autouse=True)
def injected_clock(monkeypatch):
    monkeypatch.setattr(step, "clock_ns", lambda: clock.ns)


class Spend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward_ms, backward_ms, spend):
        spend(forward_ms)
        ctx.later = lambda: spend(backward_ms)
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        assert ctx.saved_tensors
        ctx.later()
        return gradient, None, None, None


def costing(x, forward_ms, backward_ms, spend=clock.spend):
    return Spend.apply(x, forward_ms, backward_ms, spend)


class Costly(nn.Linear):
    def __init__(self, forward_ms, backward_ms, spend=clock.spend):
        super().__init__(4, 4)
        self.costs = forward_ms, backward_ms, spend

    def forward(self, x):
        return costing(super().forward(x), *self.costs)


class Wired(nn.Module):
    def __init__(self, wiring, **modules):
        super().__init__()
        self.wiring = wiring
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.wiring(self, x)


def times(run):
    """Own times."""
    return {each.name: (each.own_forward_ms, each.own_backward_ms) for each in run.summary.layer_profile.tree}


def near(expected):
    return {name: pytest.approx(pair, abs=1e-3) for name, pair in expected.items()}


def test_residuals_in_place_operations_and_shared_modules(recorded):
    def wiring(self, x):
        y = self.relu(self.a(x))
        z = self.shared(costing(self.shared(y), 7, 11))
        z += y
        return z

    model = Wired(wiring, a=Costly(1, 2), relu=nn.ReLU(inplace=True), shared=Costly(3, 5))
    with recorded(layers=True) as run:
        for _ in range(10):
            loss = costing(model(X), 13, 17).sum()
            model.zero_grad()
            loss.backward()
            clock.spend(1000)
        totals = unstall.snapshot()
    assert times(run) == near({"Wired": (7, 11), "a": (1, 2), "relu": (0, 0), "shared": (6, 10)})
    report = run.summary
    profile, root = report.layer_profile, report.layer_profile.tree[0]
    assert (root.forward_ms, root.backward_ms, root.parameter_bytes) == pytest.approx((14, 23, 160))
    assert (profile.forward.outside_ms, profile.backward.outside_ms) == pytest.approx((13, 17))
    leaves = [(each.name, each.calls, each.output_shapes, each.activation_bytes) for each in report.layers]
    assert leaves == [("a", 1, [[2, 4]], 32), ("relu", 1, [[2, 4]], 32), ("shared", 2, [[2, 4]], 64)]
    assert [(each.type, each.modules) for each in profile.types] == [("Costly", 2), ("Wired", 1), ("ReLU", 1)]
    assert (report.probed_steps, profile.steps, totals.probed_steps) == (5, 5, 4)
    assert run.rank.steps.is_profiled.tolist() == [False, True] * 5
    assert profile.probes == {}


def test_a_recurrent_decoder_with_attention_and_tuple_outputs(recorded):
    def wiring(self, x):
        memory, (hidden, _) = self.encoder(x)
        outputs = []
        for _ in range(3):
            context, _ = self.attention(hidden, memory, memory)
            hidden = self.cell(self.planted(context), hidden)
            outputs.append(hidden)
        return torch.cat(outputs)

    modules = {"encoder": nn.LSTM(4, 4), "attention": nn.MultiheadAttention(4, 1), "cell": nn.GRUCell(4, 4)}
    with recorded(layers=True) as run:
        fit(Wired(wiring, planted=Costly(2, 3), **modules), X, 2)
    layers = {each.name: each for each in run.summary.layers}
    assert {name: each.calls for name, each in layers.items()} == {
        "encoder": 1,
        "attention": 3,
        "planted": 3,
        "cell": 3,
    }
    assert (layers["encoder"].output_shapes, layers["encoder"].activation_bytes) == ([[2, 4], [1, 4], [1, 4]], 64)
    assert times(run)["planted"] == pytest.approx((6, 9))


@pytest.mark.parametrize("reentrant", [False, True])
def test_what_a_checkpoint_computes_again_is_its_layers_backward(recorded, reentrant):
    def wiring(self, x):
        return checkpoint(self.block, self.first(x), use_reentrant=reentrant, early_stop=reentrant)

    block = Wired(lambda self, x: self.b(costing(self.a(x), 7, 11)), a=Costly(1, 2), b=Costly(3, 5))
    with recorded(layers=True) as run:
        fit(Wired(wiring, first=Costly(20, 30), block=block), X, 2)
    expected = {"Wired": (0, 0), "first": (20, 30), "block": (7, 18), "block.a": (1, 3), "block.b": (3, 8)}
    assert times(run) == near(expected)


def test_several_models_and_a_loss_module(recorded):
    first, second = (nn.Sequential(Costly(*costs)) for costs in ((1, 2), (3, 5)))
    with recorded(layers=True) as run:
        for _ in range(4):
            nn.MSELoss()(second(first(X)), X).backward()
    expected = {"Sequential.0": (1, 2), "Sequential#2.0": (3, 5), "MSELoss": (0, 0)}
    assert {name: times(run)[name] for name in expected} == near(expected)


def test_evaluation_has_no_backward_times(recorded):
    model = nn.Sequential(Costly(4, 9)).eval()
    with recorded(layers=True) as run, torch.inference_mode():
        for _ in range(3):
            model(X)
            clock.spend(100)
    profile = run.summary.layer_profile
    assert times(run) == {"Sequential": (0, None), "0": (pytest.approx(4), None)}
    assert (profile.backward, profile.forward.outside_ms) == (None, 0)
    assert "Slowest layers" in str(run.summary)


@pytest.mark.parametrize("options", [{"depth": 1}, {"leaves": [nn.Sequential, "Missing"]}])
def test_a_module_can_be_made_one_layer(recorded, options):
    model = Wired(lambda self, x: self.block(x), block=nn.Sequential(Costly(1, 2), Costly(3, 5)))
    with recorded(**options) as run:
        fit(model, X, 2)
    assert times(run) == near({"Wired": (0, 0), "block": (4, 7)})
    assert any("--leaf Missing" in note for note in run.summary.notes) == ("leaves" in options)


def test_a_parametrized_module_stays_a_leaf(recorded):
    with recorded(layers=True) as run:
        fit(nn.Sequential(nn.utils.parametrizations.weight_norm(Costly(1, 2))), X, 2)
    assert [layer.name for layer in run.summary.layers] == ["0"]


def test_a_compiled_region_is_one_layer_and_is_compiled_once(recorded):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: [costing(output, 3, 5) for output in graph(*inputs)]

    inner = torch.compile(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), backend=backend, fullgraph=True)
    with recorded(layers=True) as run:
        fit(nn.Sequential(Costly(1, 2), inner), X, 4)
    assert times(run) == near({"Sequential": (0, 0), "0": (1, 2), "1": (3, 5)})
    assert len(graphs) == 1
    assert "Sequential (compiled: one layer)" in str(run.summary)

    model = nn.Linear(4, 4)
    function = torch.compile(lambda x: model(x).sum(), backend=backend)
    with recorded(layers=True) as run:
        for _ in range(4):
            function(X).backward()
    assert times(run) == near({"CompiledFunction": (3, 5)})


def plant(module, forward_ms, backward_ms):
    module.register_forward_hook(lambda _module, _inputs, output: costing(output, forward_ms, backward_ms))


@pytest.mark.parametrize(
    ("probes", "embedding", "head"),
    [({}, (1, 3), (28, 68)), ({"embedding": "embed", "blocks": "blocks", "head": "head"}, (1, 3), (20, 50))],
)
def test_the_parts_of_a_language_model(recorded, probes, embedding, head):
    model = LanguageModel()
    for module, costs in ((model.embed, (1, 2)), (model.norm, (8, 10)), (model.head, (7, 13))):
        plant(module, *costs)
    for number, block in enumerate(model.blocks, 1):
        plant(block, number, 10 * number)
    with recorded(layers=True, probes=probes) as run:
        for _ in range(3):
            costing(model(torch.ones(2, 5, dtype=torch.long))["loss"], 13, 17).backward()
        totals = unstall.snapshot()
    found = {name: tuple(vars(part).values()) for name, part in run.summary.layer_profile.probes.items()}
    assert found == near({"embedding": embedding, "first_block": (1, 11), "blocks": (6, 66), "head": head})
    assert totals.probes["blocks"] == pytest.approx((0.006, 0.066))


@pytest.mark.parametrize("mixed_precision", [False, True])
def test_training_is_bit_identical(recorded, mixed_precision):
    def weights():
        torch.manual_seed(0)
        model = LanguageModel()
        model.forward = torch.autocast("cpu", enabled=mixed_precision)(model.forward)
        fit(model, torch.randint(100, (2, 8)), 4)
        return [tensor for parameter in model.parameters() for tensor in (parameter, parameter.grad)]

    without = weights()
    with recorded(layers=True) as run:
        probed = weights()
    assert all(map(torch.equal, without, probed))
    head = run.summary.layers[-1]
    assert (head.name, head.activation_bytes) == ("head", 2 * 8 * 100 * (2 if mixed_precision else 4))


def test_a_run_too_short_says_so(recorded):
    with recorded(layers=True) as run:
        fit(Costly(0, 0), X, 1)
    assert (run.summary.layers, run.summary.layer_profile) == ([], None)
    assert any("No layer was timed" in note for note in run.summary.notes)


def test_bad_options_are_refused(tmp_path):
    with pytest.raises(unstall.UnstallError, match="--probe takes"), unstall.record(tmp_path, probes={"tail": "x"}):
        pass


def scripted_part(model):
    model[1] = torch.jit.script(model[1])
    return model


def traced_part(model):
    model[1] = torch.jit.trace(model[1], X)
    return model


def frozen_part(model):
    model[1] = torch.jit.freeze(torch.jit.script(model[1].eval()))
    return model


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("convert", "leaves"),
    [
        (torch.jit.script, 1),
        (lambda model: torch.jit.trace(model, X), 1),
        (scripted_part, 3),
        (traced_part, 3),
        (frozen_part, 3),
    ],
)
def test_a_scripted_or_traced_module_is_one_layer(recorded, convert, leaves):
    model = convert(nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.ReLU()), nn.Linear(4, 4)))
    with recorded(layers=True) as run:
        for _ in range(6):
            model(X).sum().backward()
    assert len(run.summary.layers) == leaves
    assert [layer.type for layer in run.summary.layers if layer.compiled] == ["Sequential"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "error::torch.jit.TracerWarning")
def test_tracing_and_exporting_in_a_probed_step_give_the_same_graphs(recorded):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())

    def graphs():
        exported = torch.export.export(model, (X,), dynamic_shapes=[{0: torch.export.Dim("rows")}], strict=False)
        return exported.graph_module.code, [node.kind() for node in torch.jit.trace(model, X).inlined_graph.nodes()]

    without = graphs()
    with recorded(layers=True):
        for _ in range(4):  # every second step is probed, and each of these has three
            model(X).sum().backward()
            assert graphs() == without
