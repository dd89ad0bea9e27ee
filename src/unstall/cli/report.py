from __future__ import annotations

import sys
from typing import Annotated

import typer

from unstall.cli.options import AsJson, RunFolders
from unstall.cli.pages import AsMarkdown, GpuHourCost, HtmlFile, check_one_format


def report(
    run: RunFolders = None,
    threshold: Annotated[float, typer.Option(metavar="PERCENT", help="A finding loses this much of the loop.")] = 10,
    html: HtmlFile = None,
    gpu_hour_cost: GpuHourCost = None,
    as_markdown: AsMarkdown = False,
    as_json: AsJson = False,
    schema: Annotated[bool, typer.Option("--schema", help="Print the JSON Schema of --json, and no report.")] = False,
) -> None:
    """Explain a finished, killed or still running run.

    \b
    Examples:
      unstall report --html report.html --gpu-hour-cost 2.50
      unstall report --json > report.json
    """
    from unstall.api.runs import load
    from unstall.report.documents.run import run_document
    from unstall.report.json import to_json
    from unstall.report.renderers.terminal import show, tell
    from unstall.report.schema import report_schema

    if schema:
        print(report_schema())
        return
    check_one_format(as_json, as_markdown)
    result = load(*run or ()).report(threshold / 100)
    if as_json:
        print(to_json(result))
    elif as_markdown:
        sys.stdout.buffer.write(result.to_markdown(gpu_hour_cost=gpu_hour_cost).encode())
    else:
        show(sys.stdout, run_document(result, gpu_hour_cost))
    if html:
        result.save_html(html, gpu_hour_cost=gpu_hour_cost)
        tell(f"wrote {html}")
