"""The command line and the public names, in this process."""

import copy
import pickle
import re
from pathlib import Path

import pytest
from exports.sample_runs import command, one_slow_batch
from support.recordings import save

import unstall
from unstall.cli.main import COMMANDS

MANUAL = Path(__file__).parents[2] / "docs"


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    return lambda *words: command(monkeypatch, capsys, *words)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_names_arguments_plainly_and_the_manual_has_every_option(cli, name):
    text = cli(name, "--help")[1]
    usage = r"( (\[RUN\](\.\.\.)?|BEFORE AFTER|TARGET|\[TARGET\]|SCRIPT \[ARGS\]\.\.\.))?"
    assert re.match(rf"Usage: unstall {name} \[OPTIONS\]{usage}\n", text)
    manual = "".join(page.read_text() for page in MANUAL.glob("*.md"))
    assert set(re.findall(r"^  (--[\w-]+)", text, re.MULTILINE)) <= set(re.findall(r"--[\w-]+", manual))


def test_the_version_is_shown(cli):
    assert re.fullmatch(r"unstall \d+\.\d+\.\d+\n", cli("--version")[1])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["report", "x" * 5000], "x" * 5000),
        (["watch", "--every", "9" * 400], "--every takes a time"),
        (["run", "--for", "", __file__], "--for takes a time"),
        (["tune", "--step-ms", "1e300", "data:loader"], "--step-ms must be"),
        (["demo", "--out", "."], "is not empty"),
    ],
    ids=lambda value: value[0],
)
def test_bad_input_gets_one_sentence_and_changes_nothing(cli, tmp_path, words, cause):
    (tmp_path / "train.py").write_text("mine")
    code, _, errors = cli(*words)
    assert (code, len(errors.splitlines())) == (2, 1)
    assert cause in errors
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"train.py": "mine"}


def test_whatif_takes_a_folder_from_each_host(cli, tmp_path):
    run = save(tmp_path / "one", one_slow_batch().build())
    whole = cli("whatif", run, "--free-loading", "--json")
    (tmp_path / "other").mkdir()
    worker = max(run.iterdir())
    worker.rename(tmp_path / "other" / worker.name)
    assert whole[0] == 0
    assert cli("whatif", run, "other", "--free-loading", "--json") == whole


def test_a_report_is_shown_after_the_working_folder_is_deleted(cli, tmp_path, monkeypatch):
    run = save(tmp_path / "run", one_slow_batch().build())
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir("gone")
    (tmp_path / "gone").rmdir()
    assert "train.py:" in cli("report", run)[1]


def test_runs_are_compared_as_their_folders_are(tmp_path):
    before, after = (save(tmp_path / name, one_slow_batch().build()) for name in ("before", "after"))
    assert unstall.compare(unstall.load(before), unstall.Run(str(after))) == unstall.compare(before, after)


def test_a_setting_that_is_not_text_is_explained(tmp_path):
    with pytest.raises(unstall.UnstallError, match="A setting is text"):
        unstall.Run(tmp_path).whatif({"num_workers": 2})


def test_a_snapshot_can_be_sent_to_another_rank():
    snapshot = unstall.Snapshot(counts={"rows": 3})
    for other in (pickle.loads(pickle.dumps(snapshot)), copy.deepcopy(snapshot)):
        assert other == snapshot
        with pytest.raises(TypeError):
            other.counts["rows"] = 4


def test_the_manual_lists_every_public_name(monkeypatch):
    monkeypatch.delitem(vars(unstall), "pipeline", raising=False)  # as after a bare `import unstall`
    listed = set(re.findall(r"`(?:pipeline\.)?(\w+)", (MANUAL / "reference.md").read_text()))
    assert {*dir(unstall), *unstall.pipeline.__all__} <= listed
