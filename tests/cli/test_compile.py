"""torch.compile under `unstall run`. Dynamo's state is global, so each side gets a process of its own."""

import json
import subprocess
import sys

from support.cli import as_json, unstall, write_script

SCRIPT = """
    import json, warnings
    import torch
    from torch import nn
    from torch._dynamo.utils import counters
    from torch.utils.data import DataLoader

    warned = warnings.catch_warnings(record=True).__enter__()
    torch.manual_seed(0)
    data = DataLoader(torch.rand(12, 4), batch_size=3)
    results = {}

    def network():
        return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1))

    def whole_step(model, optimizer, x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        return loss

    def run(name, model, step=whole_step):
        counters.clear()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        losses = [step(model, optimizer, x).item() for x in data]
        results[name] = losses, dict(counters["stats"]), sum(counters["graph_break"].values())

    def compiled(target, **options):
        return torch.compile(target, backend="aot_eager", **options)

    run("module", compiled(network(), fullgraph=True))
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = network()

        def forward(self, x):
            return self.layers(x)

    in_place = Network()
    in_place.compile(backend="aot_eager", fullgraph=True)
    run("in place", in_place)
    run("whole step", network(), compiled(whole_step))
    kinds = [type(f"Kind{n}", (nn.Module,), {"forward": eval(f"lambda self, x: x + {n}")}) for n in range(12)]
    run("many classes", nn.Sequential(*(compiled(kind(), fullgraph=True) for kind in kinds), network()))
    with torch.no_grad():
        run("evaluation", network(), compiled(lambda model, _, x: model(x).sum(), fullgraph=True))
    print(json.dumps([results, [str(warning.message) for warning in warned]]))
"""


def test_compiling_is_unchanged_and_accounted_for(tmp_path):
    script = write_script(tmp_path, SCRIPT)
    without = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    done = unstall("run", "--no-html", script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == json.loads(without.stdout)
    report = as_json("report", cwd=tmp_path)
    assert (report["train_steps"], report["eval_steps"], report["updates"]) == (16, 4, 16)
    assert report["lost"]["compile"] > 0.5 * report["loop_s"]
    assert report["notes"] == []


def test_tracing_that_begins_inside_a_model_after_eager_steps_sees_none_of_our_code(tmp_path):
    source = """
        import torch
        from torch import nn

        class Exporting(nn.Linear):
            def forward(self, x, exports):
                if exports:
                    inner = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
                    print(torch.export.export(inner, (x,), strict=True).graph)
                return super().forward(x)

        model = Exporting(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for number, x in enumerate(torch.utils.data.DataLoader(torch.rand(100, 4))):
            model(x, number == 90).sum().backward()
            optimizer.step()
    """
    done = unstall("run", "--no-html", write_script(tmp_path, source), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("call_function") == 2
    assert "hook failed" not in done.stderr
