"""Draws a document as one HTML file, with the style, the script, plotly and the charts' data all inside it.

Python decides all that is shown; the script only draws it.
"""

from __future__ import annotations

import functools
import html
import importlib.util
import json
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from unstall.errors import UnstallError
from unstall.report.document import Document, printable

_ASSETS = Path(__file__).with_name("assets")


def to_page(document: Document) -> str:
    groups = [group for group in document.charts() if group and group.charts]
    figures = {f"{group.id}-{n}": chart.figure for group in groups for n, chart in enumerate(group.charts)}
    # No "<" is left in the data, so no text of the user's can end its script element.
    data = json.dumps(figures, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    style, script = ((_ASSETS / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    inlined = {"style": style, "script": script, "data": data, "plotly": _plotly() if figures else ""}
    trusted = {name: Markup(text) for name, text in inlined.items()}
    return _template().render(document=document, groups=groups, inlined=trusted)


def to_notebook(document: Document, height: int) -> str:
    """The page in a frame, since a notebook's own styles and scripts must not mix with it."""
    source = html.escape(to_page(document), quote=False).replace('"', "&quot;")
    return (
        f'<iframe title="unstall report" sandbox="allow-scripts allow-downloads" srcdoc="{source}" '
        f'style="width:100%;height:{height}px;border:0;resize:vertical"></iframe>'
    )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_without_control_characters,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests["a"] = lambda part, name: type(part).__name__ == name
    return environment.get_template("page.html")


def _without_control_characters(value: Any) -> Any:
    return value if isinstance(value, Markup) else printable(str(value))


def _plotly() -> str:
    """Found without importing plotly, which is slow."""
    spec = importlib.util.find_spec("plotly")
    bundle = Path(spec.origin).with_name("package_data") / "plotly.min.js" if spec and spec.origin else None
    if bundle is None or not bundle.is_file():
        raise UnstallError("The page needs plotly's script, which is not installed: run `pip install plotly`.")
    return bundle.read_text(encoding="utf-8")
