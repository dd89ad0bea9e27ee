from __future__ import annotations

import sys
from typing import Annotated

import typer

from unstall.cli.options import AsJson, Pick
from unstall.cli.pages import HtmlFile, save_page
from unstall.errors import UnstallError


def bench(
    target: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TARGET]", help="SCRIPT [ARGS] or module:factory. By default, built-in audio."),
    ] = None,
    step_ms: Annotated[
        list[str] | None,
        typer.Option(metavar="MS", help="The simulated step, by default 10. Several, as in 5,20,50, give a sweep."),
    ] = None,
    epochs: Annotated[int, typer.Option(metavar="N", help="Timed epochs for each mode.")] = 2,
    warmup: Annotated[int, typer.Option(metavar="N", help="Batches before the timed epochs.")] = 5,
    batches: Annotated[
        int | None, typer.Option(metavar="N", help="Cut epochs to this many batches; for a TARGET, by default 50.")
    ] = None,
    modes: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="Only these modes, as in lazy,prefetch8,workers16.")
    ] = None,
    skip_ray: Annotated[bool, typer.Option("--skip-ray", help="Leave the ray mode out.")] = False,
    pick: Pick = None,
    folder: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where the cache and the clips are kept meanwhile.")
    ] = None,
    samples: Annotated[int | None, typer.Option(metavar="N", help="Built-in: clips, by default 512.")] = None,
    batch_size: Annotated[int | None, typer.Option(metavar="N", help="Built-in: clips a batch, by default 16.")] = None,
    features: Annotated[int | None, typer.Option(metavar="N", help="Built-in: mel bands, by default 80.")] = None,
    frames: Annotated[
        int | None, typer.Option(metavar="N", help="Built-in: length in 10 ms frames, by default 300.")
    ] = None,
    html: HtmlFile = None,
    as_json: AsJson = False,
) -> None:
    """Compare pipeline strategies on the same data, with no model.

    \b
    Examples:
      unstall bench --skip-ray
      unstall bench --step-ms 5,20,50 train.py --config small.yaml
    """
    from unstall.experiments.bench.driver import run_bench
    from unstall.experiments.bench.results import AudioSettings, Request
    from unstall.experiments.harness.target import parse_target
    from unstall.report.documents.bench import bench_document
    from unstall.report.json import bench_json, to_json
    from unstall.report.renderers.terminal import show, spinner

    audio = {"samples": samples, "batch_size": batch_size, "features": features, "frames": frames}
    given = {name: value for name, value in audio.items() if value is not None}
    if target and given:
        raise UnstallError(f"--{min(given).replace('_', '-')} shapes the built-in workload, and cannot go with TARGET.")
    steps = tuple(dict.fromkeys(map(_milliseconds, _split(step_ms)))) or Request.step_ms
    request = Request(steps, epochs, warmup, batches, tuple(dict.fromkeys(_split(modes))), skip_ray, folder)
    subject = parse_target(target) if target else AudioSettings(**given)

    with spinner(sys.stderr) as on_news:
        result = run_bench(subject, request, on_news, pick)
    if as_json:
        print(to_json(bench_json(result)))
    else:
        show(sys.stdout, bench_document(result))
    if html:
        save_page(html, bench_document(result))
    if not any(mode.timings for mode in result.modes):
        raise typer.Exit(1)


def _split(values: list[str] | None) -> list[str]:
    return [word.strip() for value in values or () for word in value.split(",")]


def _milliseconds(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        raise UnstallError(f"--step-ms takes milliseconds, as in 5 or 5,20,50, not {word!r}.") from None
