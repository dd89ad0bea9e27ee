"""A whole run: its trainers and the hosts that they ran on."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from unstall.analysis.assembly import build_trainer
from unstall.analysis.loaders import Loader
from unstall.analysis.rounds import Rounds, rounds_of
from unstall.analysis.trainer import Trainer
from unstall.errors import UnstallError
from unstall.store import notes
from unstall.store.reader import ProcessLog, Recording
from unstall.timeline import facts

RANKS_IN_DETAIL = 16


class NothingRecorded(UnstallError):
    pass


@dataclass(frozen=True, eq=False)
class Job:
    recording: Recording
    trainers: list[Trainer]  # one for each rank, in order
    others: list[Trainer]  # further loops: earlier attempts, other scripts of the command, helper processes

    @property
    def loop_s(self) -> float:
        return sum(trainer.loop_s for trainer in self.trainers) / len(self.trainers)

    @functools.cached_property
    def is_timed(self) -> bool:
        """If not, when the device was idle is unknown, and so is all that follows from lost time."""
        return all(trainer.is_timed for trainer in self.trainers)

    @functools.cached_property
    def last_words(self) -> dict[str, float]:
        """By host, the last instant at which any of its ranks was known to be alive."""
        return dict(sorted((trainer.log.process.host, trainer.log.last_word) for trainer in self.trainers))

    @functools.cached_property
    def rounds(self) -> Rounds:
        return rounds_of(self.trainers)

    @functools.cached_property
    def ranks_in_detail(self) -> list[Trainer]:
        """Causes, lines, loaders and hosts are worked out for the ranks that most keep the others waiting."""
        worst = sorted(self.trainers, key=lambda trainer: trainer.lost_s - 2 * trainer.own_lost_s)[:RANKS_IN_DETAIL]
        return sorted(worst, key=lambda trainer: trainer.rank)

    def one_at_a_time(self) -> Iterator[Trainer]:
        """Every rank, as a copy that takes its loaders with it: those of a large job do not all fit in memory."""
        return map(dataclasses.replace, self.trainers)

    @property
    def launch(self) -> facts.Launch | None:
        return next((note for log in self.recording.logs for note in log.notes(facts.Launch)), None)

    @functools.cached_property
    def _monitors(self) -> list[ProcessLog]:
        return [log for log in self.recording.logs if log.notes(facts.Machine)]

    def monitor_of(self, trainer: Trainer) -> ProcessLog | None:
        monitors = [log for log in self._monitors if log.process.host == trainer.log.process.host]
        return min(monitors, key=lambda log: abs(log.origin - trainer.start), default=None)

    def exit_of(self, trainer: Trainer) -> notes.Exit | None:
        """How the command that started it ended."""
        launcher = self.monitor_of(trainer)
        return launcher.last(notes.Exit) if launcher else None


def analyse(recording: Recording) -> Job:
    workers: dict[str, dict[int, list[ProcessLog]]] = defaultdict(lambda: defaultdict(list))
    for log in recording.logs:
        if log.is_worker:
            workers[log.process.host][log.process.pid].append(log)
    own = [log for log in recording.logs if not log.is_worker]
    is_large = len(own) > 2 * RANKS_IN_DETAIL and any(log.is_on_disk for log in own)
    build = _build_lightly if is_large else build_trainer
    found = sorted(filter(None, (build(log, workers[log.process.host]) for log in own)), key=_importance, reverse=True)
    if not found:
        raise NothingRecorded(_why_nothing(recording))
    by_rank: dict[int, Trainer] = {}
    for trainer in found:
        if (trainer.world_size, trainer.attempt) == (found[0].world_size, found[0].attempt):
            by_rank.setdefault(trainer.rank, trainer)
    trainers = [by_rank[rank] for rank in sorted(by_rank)]
    return Job(recording, trainers, [trainer for trainer in found if trainer not in trainers])


def _build_lightly(log: ProcessLog, worker_logs: dict[int, list[ProcessLog]]) -> Trainer | None:
    """Pulls and batches are most of a rank's memory, and which ranks need theirs is known only once all are read."""

    def read_again() -> list[Loader]:
        again = build_trainer(log, worker_logs)
        return again.loaders if again else []

    trainer = build_trainer(log, worker_logs)
    return trainer and dataclasses.replace(trainer, get_loaders=read_again)


def _importance(trainer: Trainer) -> tuple[bool, bool, float]:
    return trainer.has_model and not trainer.steps.is_eval.all(), trainer.has_model, trainer.loop_s


def _why_nothing(recording: Recording) -> str:
    if recording.damage:
        return recording.damage[0]
    launchers = [log for log in recording.logs if log.notes(facts.Launch)]
    exits = [note.code for log in launchers for note in log.notes(notes.Exit)]
    if launchers and not exits:
        return f"{recording.folder} holds no step or batch yet: try again once the job has begun to train."
    if any(exits):
        return "The command ended before it trained or loaded any data: fix what stopped it, and record it again."
    return (
        "Nothing trained and nothing loaded data: record code that calls a PyTorch model or iterates a DataLoader, "
        "in a Python started without -I, -E or -S."
    )
