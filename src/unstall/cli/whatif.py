from __future__ import annotations

import sys
from typing import Annotated

import typer

from unstall.cli.options import AsJson, RunFolders, Settings


def whatif(
    run: RunFolders = None,
    settings: Settings = None,
    cores: Annotated[float | None, typer.Option(metavar="N", help="The cores that the job may use.")] = None,
    device_speed: Annotated[float, typer.Option(metavar="X", help="A device X times as fast.", show_default=False)] = 1,
    free_loading: Annotated[bool, typer.Option("--free-loading", help="Loading costs nothing: the ceiling.")] = False,
    as_json: AsJson = False,
) -> None:
    """Predict a change from the recording alone.

    \b
    Examples:
      unstall whatif --set num_workers=8 --set persistent_workers=True
      unstall whatif --device-speed 2
    """
    from unstall.api.runs import load
    from unstall.report.documents.whatif import prediction_document
    from unstall.report.json import to_json
    from unstall.report.renderers.terminal import show

    prediction = load(*run or ()).whatif(
        *settings or (), cores=cores, device_speed=device_speed, free_loading=free_loading
    )
    if as_json:
        print(to_json(prediction))
    else:
        show(sys.stdout, prediction_document(prediction))
