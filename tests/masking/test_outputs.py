"""No made-up credential gets from a job into its run or into any output, and printed commands are safe to paste."""

import dataclasses
import gzip
import json
import shlex

import pytest
from support.cli import unstall, write_script
from support.jobs import Loading
from support.recordings import report_of

from unstall.api.runs import Run
from unstall.report.documents.run import run_document
from unstall.report.renderers.terminal import to_text
from unstall.store import format as fmt
from unstall.store import notes
from unstall.store.reader import parse
from unstall.timeline import facts

JOB = '''
import time, torch, unstall

def fetch(*args, **kwargs):
    time.sleep(0.01)

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 16
    def __getitem__(self, index):
        fetch("https://store.invalid/a.tar?sig=walrus1", headers={"Authorization": "Bearer walrus2"})  # pw: walrus3
        fetch("""[store]
            password = walrus4""", fetch("second"))
        return torch.ones(4)

class Model(torch.nn.Linear):
    def extra_repr(self):
        return "api_key=walrus5"

@torch.compile(backend="eager")
def scale(x, text):
    return x * 2 if text == "a" else x * 3

model = Model(4, 1)
for step, x in enumerate(torch.utils.data.DataLoader(Data())):
    with unstall.span("get https://me:walrus6@store.invalid"), torch.profiler.record_function('{"token": "walrus7"}'):
        model(scale(x, "wal" + f"rus sample {step // 8}")).sum().backward()
'''


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {
        path.name: gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes() for path in files
    }


def test_nothing_secret_is_in_a_run_or_in_what_is_made_from_it(tmp_path):
    script, out = write_script(tmp_path, JOB), tmp_path / "out"
    out.mkdir()
    options = "--out", out / "run", "--layers", "--trace"
    done = unstall("run", *options, script, "--wandb-key", "walrus8", cwd=tmp_path, env={"KMP_AFFINITY": "pw=walrus9"})
    assert done.returncode == 0, done.stderr
    run = Run(out / "run")
    for name in ("trace", "speedscope", "csv", "graph"):
        run.export(name, out / name)
    found = {**contents(out), "terminal": (done.stderr + str(run.report())).encode()}
    assert [name for name, data in found.items() if b"walrus" in data] == []
    stored = b"".join(data for name, data in found.items() if name.endswith(fmt.SUFFIX))
    for kept in (b"a.tar?sig=***", b"password = ***", b"api_key=***", b"text == '***'", b"//***@store", b"pw=***"):
        assert kept in stored
    assert '{"token": "***"}' in [event["name"] for event in json.loads(found["rank0.json.gz"])["traceEvents"]]


def test_an_error_in_a_loader_is_masked(tmp_path):
    source = """
        def batches():
            yield [1]
            raise OSError("403 for https://store.invalid/a?sig=" + "walrus")
        def broken():
            raise OSError("refused: " + dict(password="walrus").__repr__())
    """
    write_script(tmp_path, source, "data.py")
    for factory, kept in (("data:batches", "a?sig=***"), ("data:broken", "refused")):
        done = unstall("loader", "--json", factory, cwd=tmp_path)
        assert kept in done.stderr
        assert "walrus" not in done.stdout + done.stderr


def test_what_an_older_release_stored_is_masked_on_reading():
    stored = [
        notes.Process("host", 1, 0, 0.0),
        facts.Launch(["python", "train.py", "--db-pass", "walrus"], ["TokenStream:num_workers=2"]),
        notes.Frame(1, "train.py", 3, "main", True, 'call(key="walrus")'),
        notes.Recompile(0, "forward", "0/0: text == 'walrus'"),
        facts.Problem("loader", "OSError: https://walrus@store.invalid"),
    ]
    log = parse(fmt.file_header(0) + fmt.block(fmt.NOTES, 0, b"".join(notes.encode(note) for note in stored)), "old")
    assert log.last(facts.Launch) == facts.Launch(["python", "train.py", "--db-pass", "***"], stored[1].settings)
    assert log.last(notes.Frame).source == 'call(key="***")'
    assert log.last(notes.Recompile).guard == "0/0: text == '***'"
    assert log.last(facts.Problem).message == "OSError: https://***@store.invalid"


def verdict_on(command):
    report = report_of(Loading([30] * 100, workers=0).build())
    findings = [dataclasses.replace(report.findings[0], settings=["num_workers=2"])]
    return to_text(run_document(dataclasses.replace(report, command=command, findings=findings), in_full=False))


def test_a_printed_command_has_the_arguments_that_were_given():
    command = ["torchrun", "train.py", "--eos_token", "</s>", "--max_tokens", "512"]
    printed = verdict_on(command).partition("Try it with no edit: ")[2].splitlines()[0]
    assert shlex.split(printed) == ["unstall", "run", "--set", "num_workers=2", "--", *command]


@pytest.mark.parametrize("word", ["***", "https://***@git.invalid"])
def test_no_command_is_printed_with_a_masked_value(word):
    text = verdict_on(["torchrun", "train.py", word])
    assert "torchrun" not in text
    assert "record again with --set num_workers=2" in text
