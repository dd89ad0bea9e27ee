"""What lies around training in a real job: its start-up, and an evaluation that comes first."""

import gzip
import json

from support.cli import as_json, line_of, unstall, write_script


def test_start_up_has_its_lines_and_profiling_takes_training_steps(tmp_path):
    script = write_script(
        tmp_path,
        """
        import time
        import torch
        time.sleep(1)  # builds the dataset
        model, x = torch.nn.Sequential(torch.nn.Linear(8, 8)), torch.ones(4, 8)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with torch.no_grad():
            for _ in range(30):
                model(x)
        for _ in range(100):
            model(x).sum().backward()
            optimizer.step()
        """,
    )
    options = "--no-html", "--out", "run", "--steps", 20, "--trace", "--layers"
    done = unstall("run", *options, script, cwd=tmp_path)
    report = as_json("report", "run", cwd=tmp_path)
    assert (report["train_steps"], report["eval_steps"]) == (20, 30)
    assert report["layers"][0]["backward_ms"] > 0
    assert "Slowest layer: " in done.stderr
    with gzip.open(tmp_path / "run" / report["trace"]["files"][0]) as file:
        assert [event.get("name") for event in json.load(file)["traceEvents"]].count("unstall::backward") == 5
    seconds = {each["where"]["line"]: each["time_s"] for each in report["startup"]}
    assert seconds[line_of(script, "builds the dataset")] > 0.5
    assert line_of(script, "import torch") in seconds
