"""Jobs in a fork of the test's process, which has torch already. They may be killed, or break what they like."""

import multiprocessing
import os
import signal

import torch
from torch.utils.data import DataLoader, TensorDataset

from support.cli import TIMEOUT_S
from unstall.capture.install import install
from unstall.capture.options import Options
from unstall.store import folders

STEPS = 12


def train(each_step=lambda step: None, workers=1):
    """Returns the weights, which any change to the data, the order or the random numbers would change."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = DataLoader(TensorDataset(torch.randn(STEPS, 4)), 2, shuffle=True, num_workers=workers)
    for step, (batch,) in enumerate(batch for _ in range(2) for batch in loader):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        each_step(step)
    return [parameter.tolist() for parameter in model.parameters()]


class Forked:
    """Runs `job(recorder)`, recorded into `folder`, after `prepare()`."""

    def __init__(self, folder, job, prepare=lambda: None, **options):
        context = multiprocessing.get_context("fork")
        self.folder = folders.claim(folder)
        self._results, sending = context.Pipe(duplex=False)

        def main():
            os.setsid()
            torch.set_num_threads(1)
            prepare()
            recorder = install(Options(str(self.folder), **options))
            sending.send(job(recorder))
            recorder.close()

        self.process = context.Process(target=main)
        self.process.start()
        sending.close()

    def finish(self):
        """The exit code, and what the job returned."""
        result = None
        try:
            result = self._results.recv() if self._results.poll(TIMEOUT_S) else None
        except EOFError:
            pass
        finally:
            self.process.join(TIMEOUT_S)
            if self.process.exitcode is None:
                os.killpg(self.process.pid, signal.SIGKILL)
        return self.process.exitcode, result
