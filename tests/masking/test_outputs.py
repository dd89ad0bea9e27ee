"""No made-up credential gets from a job into its run or into any output, and printed commands are safe to paste."""

import gzip
import json
import re
import shlex

import pytest
from support.cli import unstall, write_script
from support.jobs import Loading, add_monitor
from support.recordings import save

from unstall import Run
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


def report_text(folder, command):
    rank = Loading([60] * 40, workers=0).build()
    add_monitor(rank).writer.note(facts.Launch(command, []))
    report = Run(save(folder / "run", rank)).report()
    return str(report), [word for setting in report.findings[0].settings for word in ("--set", setting)]


def test_a_printed_command_has_the_arguments_that_were_given(tmp_path):
    command = ["torchrun", "train.py", "--eos_token", "</s>", "--max_tokens", "512"]
    text, flags = report_text(tmp_path, command)
    (printed,) = re.findall(r"unstall try --set .*", text)
    assert shlex.split(printed) == ["unstall", "try", *flags, "--", *command]


@pytest.mark.parametrize("word", ["***", "https://***@git.invalid"])
def test_no_command_is_printed_with_a_masked_value(tmp_path, word):
    text, flags = report_text(tmp_path, ["torchrun", "train.py", word])
    assert "torchrun" not in text
    assert flags and " ".join(flags) in " ".join(text.split())
