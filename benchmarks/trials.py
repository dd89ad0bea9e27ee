"""How often `unstall try` calls noise a gain, and how often it finds a real one of 15%.

python benchmarks/trials.py [TRIES]

The job computes for half of each step and waits for the other half. Each try races it against a variable that does
nothing, and one that leaves out 13% of both halves. Only the timing is repeated, and the data is not checked.
"""

import sys
import tempfile
from pathlib import Path

from unstall.experiments.trials.change import Change
from unstall.experiments.trials.race import Side, race, speedup
from unstall.experiments.trials.results import Outcome
from unstall.experiments.trials.runs import Runner
from unstall.experiments.trials.search import Search

JOB = """
import os, time, torch
torch.set_num_threads(1)
parts, model, square = int(os.environ.get("PARTS", 23)), torch.nn.Linear(8, 1), torch.randn(256, 256)
for batch in torch.utils.data.DataLoader(torch.randn(400, 8), 8):
    model(batch).sum().backward()
    for _ in range(parts):
        square @ square
    time.sleep(parts * 0.0005)
"""
CHANGES = {"nothing": Change(variables=(("UNUSED", "1"),)), "15%": Change(variables=(("PARTS", "20"),))}


def main(tries=20):
    gains = dict.fromkeys(CHANGES, 0)
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(JOB)
        runner = Runner([sys.executable, str(script)], 3600, False, bool)
        first = Search(runner, list(CHANGES.values())).original
        for _ in range(tries):
            before, *variants = (Side(each, first.window, first.first) for each in (Change(), *CHANGES.values()))
            race(runner, before, variants)
            for name, side in zip(CHANGES, variants, strict=True):
                found = speedup(before, side)
                gains[name] += found.outcome == Outcome.FASTER
                figures = f"{found.likely:.2f}x ({found.low:.2f}-{found.high:.2f})"
                print(f"{name:>9}: {figures} {found.outcome.value:8} after {len(side.paces)} runs", end="")
            print(flush=True)
    print(f"Called a gain: nothing {gains['nothing']} times in {tries}, and 15% {gains['15%']} times")
    return gains["nothing"] > tries / 20 or gains["15%"] < tries * 18 / 20


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
