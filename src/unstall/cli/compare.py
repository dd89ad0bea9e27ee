from __future__ import annotations

import math
import sys
from pathlib import Path
from typing import Annotated

import typer

from unstall.cli.options import AsJson
from unstall.cli.pages import AsMarkdown, HtmlFile, check_one_format, save_page
from unstall.errors import UnstallError


def compare(
    before: Annotated[Path, typer.Argument(metavar="BEFORE", help="A run, a folder of runs, or a trace.")],
    after: Annotated[Path, typer.Argument(metavar="AFTER", help="A run, a folder of runs, or a trace.")],
    fail_slower_than: Annotated[
        float | None, typer.Option(metavar="PERCENT", help="Exit with 1 if AFTER is clearly slower by more than this.")
    ] = None,
    html: HtmlFile = None,
    as_markdown: AsMarkdown = False,
    as_json: AsJson = False,
) -> None:
    """Set two runs side by side; a regression gate for CI.

    \b
    Example:
      unstall compare --fail-slower-than 10 runs/main runs/branch
    """
    from unstall.api import runs
    from unstall.report.documents.compare import UNMATCHED, comparison_document
    from unstall.report.json import to_json
    from unstall.report.renderers.markdown import to_markdown
    from unstall.report.renderers.terminal import show, tell

    if fail_slower_than is not None and not 0 <= fail_slower_than < math.inf:
        raise UnstallError(f"--fail-slower-than takes a percentage of zero or more, not {fail_slower_than}.")
    check_one_format(as_json, as_markdown)
    comparison = runs.compare(before, after)
    document = comparison_document(comparison)
    if as_json:
        print(to_json(comparison))
    elif as_markdown:
        sys.stdout.buffer.write(to_markdown(document).encode())
    else:
        show(sys.stdout, document)
    if html:
        save_page(html, document)
    if fail_slower_than is not None and comparison.unmatched:
        tell(f"The gate was not applied, because the work cannot be matched. {UNMATCHED[comparison.unmatched]}")
    if fail_slower_than is not None and comparison.speedup and comparison.is_slower_than(fail_slower_than / 100):
        tell(f"{after} is {1 / comparison.speedup - 1:.0%} slower than {before}; the limit is {fail_slower_than:g}%.")
        raise typer.Exit(1)
