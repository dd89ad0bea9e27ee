"""Fills a template, with the style, the script, plotly and the charts' data all inside the one file."""

from __future__ import annotations

import functools
import html
import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from unstall import wording
from unstall.errors import UnstallError
from unstall.report.blocks import Block
from unstall.report.console import plain
from unstall.report.findings import listed_hazards, loss_of, nothing_found, trial_command, trial_hint
from unstall.report.html.figures import Section, colour_name
from unstall.report.lines import code_of, place_of

NOTEBOOK_HEIGHT = 760
_ASSETS = Path(__file__).with_name("assets")


def render_page(template: str, title: str, sections: Sequence[Section | None], **values: object) -> str:
    shown = [section for section in sections if section and section.charts]
    figures = {f"{each.id}-{n}": chart.figure for each in shown for n, chart in enumerate(each.charts)}
    # No "<" is left in the data, so no text of the user's can end its script element.
    data = json.dumps(figures, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    style, script = ((_ASSETS / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    inlined = {"style": style, "script": script, "data": data, "plotly": _plotly() if figures else ""}
    trusted = {name: Markup(text) for name, text in inlined.items()}
    return _environment().get_template(template).render(title=title, sections=shown, inlined=trusted, **values)


def result_page(
    title: str, subject: str, summary: list[Block], sections: Sequence[Section | None], details: list[Block]
) -> str:
    """For a command whose text is shown whole, with charts between its summary and the rest."""
    summary = [Block("", block.parts) if block.title == title else block for block in summary]
    return render_page("result.html", title, sections, subject=subject, summary=summary, blocks=details)


def in_a_frame(page: str) -> str:
    """For a notebook, whose own styles and scripts must not mix with the page's."""
    source = html.escape(page, quote=False).replace('"', "&quot;")
    return (
        f'<iframe title="unstall report" sandbox="allow-scripts allow-downloads" srcdoc="{source}" '
        f'style="width:100%;height:{NOTEBOOK_HEIGHT}px;border:0;resize:vertical"></iframe>'
    )


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_without_control_characters,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    helpers = (code_of, colour_name, listed_hazards, loss_of, nothing_found, place_of, trial_command, trial_hint)
    environment.globals.update({helper.__name__: helper for helper in helpers}, say=wording)
    return environment


def _without_control_characters(value: Any) -> Any:
    return plain(value).plain if isinstance(value, str) and not isinstance(value, Markup) else value


def _plotly() -> str:
    """Found without importing plotly, which is slow."""
    spec = importlib.util.find_spec("plotly")
    bundle = Path(spec.origin).with_name("package_data") / "plotly.min.js" if spec and spec.origin else None
    if bundle is None or not bundle.is_file():
        raise UnstallError("The page needs plotly's script, which is not installed: run `pip install plotly`.")
    return bundle.read_text(encoding="utf-8")
