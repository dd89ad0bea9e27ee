import os
import subprocess
import sys
from pathlib import Path

import pytest
from integrations.running import SCRIPTS, report_of

from unstall import UnstallError, environment


def test_a_python_given_the_variables_makes_the_folder_and_starts_a_monitor():
    variables = environment("deep/run", settings=["num_workers=1"])
    assert environment("deep/run", settings="num_workers=1") == variables
    Path("deep").rename("elsewhere")
    code = "from parts import *; train(torch.utils.data.DataLoader(Reviews(40), 4), model=Model(0.1))"
    subprocess.run([sys.executable, "-c", code], env={**os.environ, **variables}, cwd=SCRIPTS, check=True)
    report = report_of("deep/run")
    assert (report.updates, len(report.loaders[0].workers)) == (10, 1)
    assert report.hosts[0].machine_cores == os.cpu_count()


def test_an_earlier_run_and_a_bad_setting_are_refused():
    Path("old").mkdir()
    Path("old", "run.json").write_text("{}")
    with pytest.raises(UnstallError, match="another job's run"):
        environment("old")
    with pytest.raises(UnstallError, match="did you mean num_workers"):
        environment("new", settings=["numworkers=2"])
    assert not Path("new").exists()
