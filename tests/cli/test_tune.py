import json

import pytest
import torch
from support.cli import assert_one_sentence, unstall, write_script
from support.jobs import Loading, add_monitor
from support.recordings import job_of, save

from unstall.experiments.harness.shortlist import Shortlist
from unstall.experiments.tune.results import Trial, conclude
from unstall.experiments.tune.task import batch_ms, time_loader
from unstall.simulation.model import Replay
from unstall.store import tables

SCRIPT = """
    import sys, time, torch
    from torch.utils.data import DataLoader

    class Remote:
        def __len__(self):
            return 4000

        def __getitem__(self, index):
            time.sleep(float(sys.argv[1]))
            return torch.ones(1)

    print("started")
    model = torch.nn.Linear(1, 1)
    for step, batch in enumerate(DataLoader(Remote(), batch_size=4)):
        time.sleep(0.03)
        model(batch).sum().backward()
        if step == 4:
            open("checkpoint", "wb").close()
            torch.save(model, "checkpoint")
    print("finished")
"""


def test_real_steps_are_timed_and_the_script_leaves_its_checkpoint_as_it_was(tmp_path):
    (tmp_path / "checkpoint").write_text("a week of training")
    done = unstall("tune", "--batches", 16, "--budget", "16s", write_script(tmp_path, SCRIPT), 0.02, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "8 training steps" in done.stderr
    assert "DataLoader(..., num_workers=" in done.stdout
    assert "on real steps" in done.stdout
    assert (done.stderr.count("started"), done.stderr.count("finished")) == (1, 0)
    assert (tmp_path / "checkpoint").read_text() == "a week of training"


def test_a_loader_that_keeps_up_is_kept_and_the_step_can_come_from_a_run(tmp_path):
    save(tmp_path / "run", Loading([1] * 20, step_ms=80).build())
    done = unstall("tune", "--from", "run", "--batches", 10, "--json", write_script(tmp_path, SCRIPT), 0, cwd=tmp_path)
    tuning = json.loads(done.stdout)
    assert (tuning["keep"], tuning["best"], tuning["step_ms"]) == (
        True,
        {"num_workers": 0},
        pytest.approx(80, rel=0.01),
    )


def test_several_ranks_are_declined(tmp_path):
    assert_one_sentence(unstall("tune", "torchrun", "train.py", cwd=tmp_path), "several ranks")
    script = write_script(tmp_path, "import torch\ntorch.distributed.init_process_group('gloo')")
    done = unstall("tune", script, cwd=tmp_path)
    assert (done.returncode, "several ranks" in done.stderr.splitlines()[-1]) == (2, True)


def test_the_cheapest_setting_within_noise_of_the_best_wins():
    def best(*times):
        return conclude("Rows", 10, [Trial({"num_workers": n}, ms, ms, 50, []) for n, ms in times], []).best

    assert best((1, 40), (8, 10), (4, 10.2), (2, 20)) == {"num_workers": 4}
    assert best((8, 10.1), (4, 10)) == {"num_workers": 8}


@pytest.mark.parametrize(("shm_free", "most_workers"), [(1 << 40, range(6, 17)), (500_000_000, range(3, 5))])
def test_the_shortlist_stays_within_shared_memory(shm_free, most_workers):
    rank = Loading([60] * 100, batch={"nbytes": 100_000_000}).build()
    add_monitor(rank).add(tables.HOST, time=1100, shm_free=shm_free, memory_free=1 << 40)
    job = job_of(rank)
    replay = Replay(job.lead)
    shortlist = Shortlist(replay, 0, lambda setup: batch_ms(replay, 1000, setup))
    assert max(each.setup.workers for each in shortlist.worth_measuring(keep_order=False)) in most_workers
    assert bool(shortlist.notes) == (shm_free < 1 << 40)


def test_every_trial_gets_the_same_samples_from_a_batch_sampler_with_no_length():
    class Endless(torch.utils.data.BatchSampler):
        def __len__(self):
            raise NotImplementedError

    drawn = []
    sampler = torch.utils.data.RandomSampler(range(100), generator=torch.Generator())
    loader = torch.utils.data.DataLoader(range(100), batch_sampler=Endless(sampler, 2, False), collate_fn=drawn.append)
    for _ in range(2):
        time_loader(loader, {}, None, batches=10, seconds=60)
    assert drawn[:10] == drawn[10:]
