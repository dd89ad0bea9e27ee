import itertools
import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import two_ranks
from support.cli import as_json, line_of, unstall

import unstall as api

SCRIPT = Path(two_ranks.__file__)
EXPECTED = {"loader": ("sample_io", [1]), "backward": ("slow_rank", [1]), "logging": ("loop_code", [0])}
STORES = itertools.count()


@pytest.fixture
def two_forked_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    context = multiprocessing.get_context("fork")

    def run(*arguments, job=two_ranks.train):
        results, store = context.SimpleQueue(), f"file://{tmp_path}/store-{next(STORES)}"

        def one(rank):
            results.put(two_ranks.in_group(job, *arguments, init_method=store, rank=rank, world_size=2))

        ranks = [context.Process(target=one, args=(rank,)) for rank in range(2)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(120)
        assert [rank.exitcode for rank in ranks] == [0, 0]
        return results.get()

    return run


def assert_blames(found, fault):
    assert (found["cause"], found["ranks"]) == EXPECTED[fault]
    assert found["where"]["line"] == line_of(SCRIPT, f"# {fault}")
    assert found["lost_s"] == pytest.approx(two_ranks.STEPS * two_ranks.LATE_S, rel=0.5)


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("fault", [*EXPECTED, "none"])
def test_the_late_rank_is_blamed_and_never_the_one_that_waits(two_forked_ranks, tmp_path, fault, batch_norm):
    with api.record(tmp_path / "run") as run:
        two_forked_ranks(fault, batch_norm)
    report = run.report(threshold=0.2).to_dict()
    assert (report["ranks"], report["updates"], report["hazards"]) == (2, two_ranks.STEPS, [])
    if fault == "none":
        assert report["findings"] == []
    else:
        (found,) = report["findings"]
        assert_blames(found, fault)
        assert report["ledger"]["peers"] == pytest.approx(found["lost_s"] / 2, rel=0.6)
        assert 1.4 < found["speedup"] < 2.8


def test_accumulating_with_no_no_sync_is_found_with_the_settings_of_ddp(two_forked_ranks, tmp_path):
    with api.record(tmp_path / "run") as run:
        two_forked_ranks("accumulation")
    (found,) = (each for each in run.report(threshold=0.01).findings if each.cause == "communication")
    assert "in 5 steps for each update" in " ".join(found.evidence)
    assert "model.no_sync()" in found.fix
    assert "find_unused_parameters=False" in found.fix


@pytest.mark.parametrize("kind", ["no work", "compiled", "rewritten"])
def test_a_wait_is_seen_with_no_work_to_wait_for(two_forked_ranks, tmp_path, kind):
    with api.record(tmp_path / "run") as run:
        two_forked_ranks(kind, job=two_ranks.wait_without_work)
    (found,) = run.report(threshold=0.3).findings
    assert (found.cause, found.ranks, found.where.line) == ("loop_code", [1], line_of(SCRIPT, "# late"))


def _metrics_on_one_rank_only():
    if two_ranks.dist.get_rank() == 0:
        two_ranks.torch.nn.Linear(1, 1)(two_ranks.torch.ones(1)).backward()
    keys = [None, None]
    two_ranks.dist.all_gather_object(keys, list(api.metrics()))
    return keys


def test_metrics_have_the_same_keys_on_every_rank(two_forked_ranks, tmp_path):
    with api.record(tmp_path / "run"):
        first, second = two_forked_ranks(job=_metrics_on_one_rank_only)
    assert first == second
    assert "unstall/lost_share/input" in first


def test_under_fsdp_too(two_forked_ranks, tmp_path):
    with api.record(tmp_path / "run") as run:
        two_forked_ranks("logging", False, True)
    assert_blames(run.report().to_dict()["findings"][0], "logging")


def test_recording_leaves_the_parameters_identical(two_forked_ranks, tmp_path):
    without = two_forked_ranks("none", True)
    with api.record(tmp_path / "run"):
        assert two_forked_ranks("none", True) == without


TWO_HOSTS = """
set -e
mount -t tmpfs none /run
ip netns add first
ip netns add second
ip link add link0 netns first type veth peer name link0 netns second
rank=0
for host in first second; do
    ip -n $host address add 192.0.2.$((rank + 1))/24 dev link0
    ip -n $host link set link0 up
    ip -n $host link set lo up
    RANK=$rank ip netns exec $host unshare --uts --time --fork --monotonic $((rank * 86400)) \\
        sh -c 'hostname "$0" && exec "$1" -m unstall run --no-html --out "$0" "$2" loader' $host "$1" "$2" &
    rank=$((rank + 1))
done
wait
"""
OWN_NETWORK = ["unshare", "--net", "--mount", "--map-root-user"]


def can_make_hosts():
    trial = [*OWN_NETWORK, "unshare", "--time", "--fork", "ip", "link", "add", "type", "veth"]
    return all(map(shutil.which, ("ip", "unshare"))) and not subprocess.run(trial, capture_output=True).returncode


@pytest.mark.skipif(not can_make_hosts(), reason="needs iproute2, and network and time namespaces")
def test_two_hosts_with_their_own_folders_and_clocks(tmp_path):
    env = {
        **os.environ,
        "MASTER_ADDR": "192.0.2.1",
        "MASTER_PORT": "29500",
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "link0",
    }
    command = [*OWN_NETWORK, "sh", "-c", TWO_HOSTS, "sh", sys.executable, SCRIPT]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=200)
    assert done.stderr.count("Only 1 of 2 ranks") == 2, done.stderr
    report = as_json("report", "first", "second", cwd=tmp_path)
    assert [rank["host"] for rank in report["by_rank"]] == ["first", "second"]
    # The two hosts share this machine's cores, so each may really wait for the other's processes.
    found = next(each for each in report["findings"] if each["cause"] != "cpu_contention")
    assert_blames(found, "loader")
    assert any("on second" in line for line in found["evidence"])


def test_an_elastic_restart_is_reported(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, torch\n"
        "restarts = int(os.environ['TORCHELASTIC_RESTART_COUNT'])\n"
        "model = torch.nn.Linear(1, 1)\n"
        "for _ in range(5 + 2000 * restarts):\n"
        "    model(torch.ones(1)).backward()\n"
        "raise SystemExit(1 - restarts)\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--max-restarts=1"]
    done = unstall("run", "--no-html", "--", *torchrun, "train.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    report = as_json("report", cwd=tmp_path)
    assert any("started 2 times" in note for note in report["notes"])
