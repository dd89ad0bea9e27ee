"""The table of ranks, and what differs between them."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType

from unstall.analysis.ranks.summary import RankDifference, RankSummary
from unstall.report.console import heading, indented, table
from unstall.results.report import Report
from unstall.wording import duration, percent, ranks_named

RANKS_SHOWN = 16
_RANK_HEADERS = ["rank", "host", "steps", "computing", "own waits", "waiting for peers", "last to arrive"]


def rank_details(report: Report) -> Iterator[RenderableType]:
    if report.ranks < 2:
        return
    yield from heading(
        "Ranks" + (f" (the {RANKS_SHOWN} that are most often last)" if report.ranks > RANKS_SHOWN else "")
    )
    shown = sorted(
        sorted(report.by_rank, key=lambda each: -(each.last_share or 0))[:RANKS_SHOWN], key=lambda each: each.rank
    )
    yield table(_RANK_HEADERS, map(_rank_row, shown), left=(0, 1))
    yield from (indented(_difference_text(each)) for each in report.rank_differences)


def _rank_row(rank: RankSummary) -> list[str]:
    times = map(duration, (rank.busy_s, rank.own_lost_s, rank.peers_s))
    return [str(rank.rank), rank.host, f"{rank.steps:,}", *times, percent(rank.last_share)]


def _difference_text(difference: RankDifference) -> str:
    values = "; ".join(
        f"{value} on {ranks_named(ranks)}" for value, ranks in list(difference.ranks.items())[:RANKS_SHOWN]
    )
    return f"Differs: {difference.name} is {values}"
