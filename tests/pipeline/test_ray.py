"""Against a real Ray. In every Python that it starts, a guard blocks and notes contact with any other host."""

import json
import os
import secrets
import socket
import subprocess
import sys

import pytest
from support.cli import TIMEOUT_S, write_script
from torch.utils.data import ChainDataset, DataLoader

from unstall import UnstallError
from unstall.pipeline import RayLoader

GUARD = """
    import os, socket, sys

    def guard(event, arguments):
        if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
            host = arguments[1][0]
        elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
            host = arguments[0]
        else:
            return
        if host not in (None, "", "127.0.0.1", "::1", "localhost", socket.gethostname()):
            note("contacts", f"{event} {host}")
            raise OSError("blocked by the test")

    def note(name, text):
        with open(os.path.join(os.path.dirname(__file__), name), "a") as file:
            print(text, file=file)

    sys.addaudithook(guard)
    note("guarded", " ".join(sys.orig_argv))
"""

DATA = """
    import os, random, torch

    class Rows:
        def __len__(self):
            return 21
        def __getitem__(self, index):
            if index < 0:
                raise KeyError("planted")
            return index, torch.rand(()), os.environ["HOME"]

    class Changing:
        def __init__(self):
            self.epoch, self.generator = 0, random.Random(0)
        def __len__(self):
            return 4
        def __getitem__(self, index):
            return self.epoch, self.generator.random(), self.opened

    def open_files(worker):
        torch.utils.data.get_worker_info().dataset.opened = True

    def make():
        return torch.utils.data.DataLoader(range(12), batch_size=2)
"""

SCRIPT = """
    import json, os, subprocess, sys
    import ray, torch
    from torch.utils.data import DataLoader
    from data import Changing, Rows, open_files
    from unstall.pipeline import RayLoader

    def epoch(loader, seed):
        torch.manual_seed(seed)
        return [[indices.tolist(), noise.tolist(), homes[0]] for indices, noise, homes in loader]

    loader = RayLoader(DataLoader(Rows(), batch_size=4, sampler=range(20, -1, -1)), workers=1, batches_per_task=2)
    seen = {"length": len(loader), "epochs": [epoch(loader, seed) for seed in (1, 1, 2)]}
    try:
        list(RayLoader(DataLoader(Rows(), sampler=[-1])))
    except KeyError as error:
        seen["error"] = str(error)
    changing = DataLoader(Changing(), batch_size=None, num_workers=1, worker_init_fn=open_files)
    loader, seen["changing"] = RayLoader(changing, batches_per_task=1), []
    for changing.dataset.epoch in range(2):
        seen["changing"] += loader
    seen["address"] = ray.get_runtime_context().gcs_address
    bench = "-m unstall bench --json --modes ray --epochs 1 --warmup 0 --step-ms 1 data:make".split()
    env = {**os.environ, "RAY_ADDRESS": seen["address"]}
    seen["bench"] = json.loads(subprocess.run([sys.executable, *bench], env=env, stdout=subprocess.PIPE).stdout)
    seen["jobs"] = len(ray._private.state.jobs())
    json.dump(seen, open("seen.json", "w"))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ray")


@pytest.fixture(scope="module")
def seen(folder):
    write_script(folder, GUARD, "sitecustomize.py")
    write_script(folder, DATA, "data.py")
    (folder / ".ray").mkdir()
    (folder / ".ray/auth_token").write_text(secrets.token_hex())  # which a second driver needs to join
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    env |= {"HOME": str(folder), "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), env.get("PYTHONPATH")]))}
    command = [sys.executable, write_script(folder, SCRIPT)]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=TIMEOUT_S)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "seen.json").read_text())


def test_batches_come_in_the_samplers_order(seen):
    assert seen["length"] == len(seen["epochs"][0]) == 6
    assert [index for batch in seen["epochs"][0] for index in batch[0]] == list(range(20, -1, -1))


def test_augmentation_follows_the_jobs_seed_and_never_repeats(seen):
    first, again, other = ([value for batch in epoch for value in batch[1]] for epoch in seen["epochs"])
    assert first == again
    assert len({*first, *other}) == 42


def test_the_datasets_error_reaches_the_loop(seen):
    assert "planted" in seen["error"]


def test_the_dataset_sees_the_users_home(seen, folder):
    assert seen["epochs"][0][0][2] == str(folder)


def test_bench_joins_the_cluster_that_ray_address_names(seen):
    (mode,) = seen["bench"]["modes"]
    assert (mode["reason"], mode["same_data"], mode["samples"], seen["jobs"]) == (None, True, 12, 2)


def test_the_ray_that_we_start_contacts_nobody(seen, folder):
    assert seen["address"].startswith("127.0.0.1:")
    assert "dashboard.py" in (folder / "guarded").read_text()
    assert not (folder / "contacts").exists(), (folder / "contacts").read_text()


def test_a_dead_address_fails_at_once(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(UnstallError, match="Cannot reach the Ray cluster"):
            RayLoader(DataLoader(range(2)))


@pytest.mark.parametrize(
    ("loader", "message"), [([1], "needs a DataLoader"), (DataLoader(ChainDataset([])), "iterable dataset")]
)
def test_what_ray_cannot_share_out_is_explained(loader, message):
    with pytest.raises(UnstallError, match=message):
        RayLoader(loader)


def test_a_dataset_is_set_up_follows_its_epoch_and_never_repeats_its_own_draws(seen):
    epochs, draws, opened = zip(*seen["changing"], strict=True)
    assert (epochs, len(set(draws)), all(opened)) == ((0, 0, 0, 0, 1, 1, 1, 1), 8, True)
