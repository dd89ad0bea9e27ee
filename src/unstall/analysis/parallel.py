"""Spreads the parts of a large job over the cores."""

from __future__ import annotations

import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_tasks: Sequence[Callable[[], Any]] = ()  # in a child


def run_all(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Results must be picklable. Only forked children will do, since spawned ones would run the user's script again."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return [task() for task in tasks]
    if (processes := min(len(tasks), len(os.sched_getaffinity(0)))) < 2:
        return [task() for task in tasks]
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(processes, context, initializer=_inherit, initargs=(tasks,)) as pool:
        with warnings.catch_warnings():  # about forking beside threads: the children take none of their locks
            warnings.simplefilter("ignore", DeprecationWarning)
            results = pool.map(_run, range(len(tasks)))
        return list(results)


def _inherit(tasks: Sequence[Callable[[], Any]]) -> None:
    global _tasks
    _tasks = tasks


def _run(number: int) -> Any:
    return _tasks[number]()
