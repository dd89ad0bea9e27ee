"""Runs each scenario in a process of its own, and judges the report. The tests and the benchmark share this."""

import gc
import multiprocessing
import warnings

import numpy.random  # noqa: F401 - or each new worker would import it
import torch

import unstall
from scenarios.kit import stepper

# More than the monitor and rounding account for.
FOREIGN_CORES = 0.15


def warm_up():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    stepper(0)()  # the first optimizer imports much
    list(torch.utils.data.DataLoader(range(1), num_workers=1))  # and so does the first batch from a worker
    gc.freeze()  # or one collection of all that would be a fault in a short job


def forked(function, *arguments):
    """Each job gets a fresh process, without paying for torch's import again."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    process = context.Process(target=lambda: results.put(function(*arguments)))
    process.start()
    process.join()
    if process.exitcode:
        raise RuntimeError(f"{function.__name__}{arguments} ended with status {process.exitcode}.")
    return results.get()


def record(scenario, folder, options):
    scenario.prepare()
    with unstall.record(folder):
        scenario.run(options)


def mistakes(scenario, report):
    """How the findings differ from what was planted."""
    findings = report.findings
    # On a busy machine a job really waits for cores, but the recording must show the processes that took them.
    if "cpu_contention" not in scenario.causes and _foreign_cores(report) >= FOREIGN_CORES:
        findings = [found for found in findings if not _blames_other_processes(found)]
        if findings != report.findings:  # and that wait leaves the planted fault a smaller share of the loop
            findings += [found for found in report.minor if found.cause in scenario.causes]
    causes = tuple(found.cause for found in findings)
    if causes != scenario.causes:
        return [f"found {causes}, planted {scenario.causes}"]
    wrong = []
    if scenario.planted_line and (line := findings[0].where and findings[0].where.line) != scenario.planted_line:
        wrong.append(f"named line {line}, planted at {scenario.planted_line}")
    # Other programs that really took the cores can hide a lesser limit on them.
    is_crowded_out = _foreign_cores(report) >= FOREIGN_CORES and findings and _blames_other_processes(findings[0])
    if scenario.fix_names and scenario.fix_names not in findings[0].fix and not is_crowded_out:
        wrong.append(f"the fix does not name {scenario.fix_names}")
    return wrong


def _foreign_cores(report):
    (host,) = report.hosts
    return (host.busy_cores or 0) - (host.job_cores or 0)


def _blames_other_processes(found):
    return found.cause == "cpu_contention" and "processes" in found.fix
