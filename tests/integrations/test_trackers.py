"""`unstall.metrics()` and the exports go into the real trackers as the manual shows, and are read back."""

import json
from pathlib import Path

import pytest
from support.cli import as_json, in_process, unstall, write_script

SCRIPT = """
    import json, time, mlflow, torch, wandb
    from torch.utils.tensorboard import SummaryWriter
    from unstall import metrics

    wandb.init(mode="offline")
    writer, model = SummaryWriter("board"), torch.nn.Linear(1, 1)
    with mlflow.start_run():
        for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(60, 1))):
            model(batch).backward()
            time.sleep(0.05)
            latest = metrics()
            wandb.log(latest, step=step)
            mlflow.log_metrics(latest, step=step)
            for name, value in latest.items():
                writer.add_scalar(name, value, step)
    writer.close()
    json.dump([latest, dict(wandb.run.summary)], open("logged.json", "w"))
    wandb.finish()
"""


@pytest.fixture(autouse=True)
def local_trackers(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    for name in ("MLFLOW_ALLOW_FILE_STORE", "MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK"):
        monkeypatch.setenv(name, "true")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


def test_metrics_and_exports_arrive_in_each_tracker(tmp_path):
    import mlflow
    import pandas
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    done = unstall("run", write_script(tmp_path, SCRIPT), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    latest, in_wandb = json.loads(Path("logged.json").read_text())
    assert latest["unstall/waiting_share"] > 0.5
    (run,) = mlflow.search_runs(output_format="list")
    board = EventAccumulator("board").Reload()
    in_board = {name: board.Scalars(name)[-1].value for name in latest}
    for logged in (in_wandb, run.data.metrics, in_board):
        assert {name: logged[name] for name in latest} == pytest.approx(latest, rel=1e-5)

    assert in_process("export", "--format", "csv", "--out", "tables", cwd=tmp_path).returncode == 0
    steps = pandas.read_csv("tables/steps.csv")
    assert len(wandb.Table(dataframe=steps).data) == as_json("report", cwd=tmp_path)["steps"] == 60
    with mlflow.start_run(run.info.run_id):
        mlflow.log_table(steps, "steps.json")
        mlflow.log_artifact(next(tmp_path.glob(".unstall/*/report.html")))
    assert {each.path for each in mlflow.artifacts.list_artifacts(run_id=run.info.run_id)} == {
        "report.html",
        "steps.json",
    }


def test_try_starts_no_run_in_any_of_them(tmp_path):
    done = unstall("try", "--budget", "1s", "--env", "UNUSED=1", write_script(tmp_path, SCRIPT), cwd=tmp_path)
    assert (done.returncode, "same" in done.stdout) == (0, True), done.stderr
    assert {path.name for path in tmp_path.rglob("*")} == {"train.py", "home", "ray_bootstrap_config.yaml"}
