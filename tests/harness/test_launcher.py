import sys

from support.cli import write_script

import unstall
from unstall.capture.options import Options
from unstall.experiments.launcher.job import JobSpec, run_job, temporary_run

ENDLESS = """
    import itertools, os, torch

    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    print(os.environ["VARIANT"], flush=True)
    for batch in itertools.cycle(torch.utils.data.DataLoader(torch.ones(100, 1))):
        model(batch).sum().backward()
        optimizer.step()
        torch.save(model, "checkpoint")
"""


def test_a_whole_command_is_recorded_in_the_sandbox_and_ended_at_its_limit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "checkpoint").write_text("a week of training")
    command = ["sh", "-c", f'"{sys.executable}" "{write_script(tmp_path, ENDLESS)}"; echo finished']
    with temporary_run() as folder, open("output", "w") as output:
        job = JobSpec(command, Options(str(folder), steps=5), {"VARIANT": "after"}, sandboxed=True)
        assert run_job(job, stdout=output) == 0
        assert unstall.Run(folder).report().steps == 5
    assert (tmp_path / "output").read_text() == "after\n"
    assert (tmp_path / "checkpoint").read_text() == "a week of training"
    assert not folder.exists()
