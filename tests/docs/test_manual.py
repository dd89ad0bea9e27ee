"""The manual's commands are run, in a small project, and its links are followed."""

import functools
import gzip
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import typer.main
from support.cli import in_process, unstall, write_script
from support.traces import training

from unstall.cli.main import COMMANDS, app

ROOT = Path(__file__).parents[2]
# Other pages read the runs that the guide makes.
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").glob("*.md"), key=lambda page: page.stem != "getting-started"),
]
# These take minutes, and have tests of their own. So they are only parsed here, but for `make test-manual`.
SLOW = ("bench", "demo", "tune", "try")
ONLY_READ = ("report", "whatif", "compare", "export", "watch")
EXAMPLES = "examples/"  # `make test-integrations` runs these
ACTIVATED_PATH = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])

DATA = """
    import time, torch
    from torch.utils.data import DataLoader

    class Rows:
        def __len__(self):
            return 120

        def __getitem__(self, index):
            time.sleep(0.003)
            return torch.ones(4)

    def make_loader():
        return DataLoader(Rows(), batch_size=4)
"""
TRAIN = """
    import time, torch
    from data import make_loader

    OPERATORS = torch.library.Library("manual", "DEF")
    OPERATORS.define("work(float seconds) -> ()")
    OPERATORS.impl("work", lambda seconds: time.sleep(seconds), "CompositeExplicitAutograd")

    class Model(torch.nn.Sequential):
        def forward(self, x):
            torch.ops.manual.work(0.01)
            return super().forward(x)

    model = Model(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    for batch in make_loader():
        model(batch).sum().backward()
"""


def commands_in(page):
    blocks = re.findall(r"^```\w*\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    lines = (line.removeprefix("$ ") for block in blocks for line in block.replace("\\\n", "").splitlines())
    return [
        shlex.split(line.partition(" > ")[0], comments=True)[1:]
        for line in lines
        if re.match(r"unstall [a-z]+( |$)", line)
    ]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    write_script(folder, DATA, "data.py")
    for name in ("train.py", "main.py"):
        write_script(folder, TRAIN, name)
    (folder / "traces").mkdir()
    for name in ("trace", "before", "after", "traces/rank0", "traces/rank1"):
        (folder / f"{name}.json.gz").write_bytes(gzip.compress(training().text().encode()))
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if commands_in(page)], ids=lambda page: page.name)
def test_every_command_works(page, project):
    for name, *words in dict.fromkeys(map(tuple, commands_in(page))):
        command = typer.main.get_command(app).commands[name]
        command.make_context(name, list(words))
        if EXAMPLES not in " ".join(words) and (name not in SLOW or os.environ.get("WHOLE_MANUAL")):
            start = in_process if name in ONLY_READ else functools.partial(unstall, env={"PATH": ACTIVATED_PATH})
            done = start(name, *words, cwd=project)
            assert done.returncode == 0, (name, words, done.stderr)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_help_has_an_example_that_parses(name):
    command = typer.main.get_command(app).commands[name]
    examples = re.findall(rf"unstall {name}\b(.*)", command.help)
    assert examples
    for example in examples:
        command.make_context(name, shlex.split(example.partition(" >")[0]))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], anchor
