"""Markdown, the JSON Schema and the flat metrics."""

import html
import json
import math
import re
import sys
from pathlib import Path

import jsonschema
import pytest
from exports.sample_runs import HOSTILE, SPELLED_OUT, command, one_slow_batch, with_everything
from markdown_it import MarkdownIt
from support.cli import unstall as run_unstall
from support.jobs import Loading
from support.recordings import Rank, report_of, save

from unstall import metrics
from unstall.report.documents.run import run_document
from unstall.report.json import to_dict
from unstall.report.renderers.markdown import escaped, to_markdown
from unstall.report.schema import report_schema

PUBLISHED = Path(__file__).parents[2] / "docs" / "report.schema.json"
to_html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render


def test_markdown_holds_the_verdict_and_users_text_stays_text(tmp_path, monkeypatch, capsys):
    run = save(tmp_path / "run", with_everything(HOSTILE))
    page = to_html(command(monkeypatch, capsys, "report", run, "--markdown", "--gpu-hour-cost", "2")[1])
    ours = "h2 h3 h4 p strong pre code table thead tbody tr th td details summary"
    assert set(re.findall(r"<(\w+)", page)) == set(ours.split())
    text = html.unescape(page).replace("\u2060", "")
    assert text.startswith("<h2>Waiting 60% of the time")
    assert all(part in text for part in ("Waiting costs $", "<td>checkpoint</td>", "Predicted:", "unstall try --set"))
    assert f"<td>{SPELLED_OUT}</td>" in text
    assert f"{SPELLED_OUT} loader" in text
    assert "\x1b" not in text


@pytest.mark.parametrize(
    "text",
    [
        "__init__",
        "a_b _c_",
        "# x",
        "- x",
        "1. x",
        "12. x",
        "2024) x",
        "3.",
        "~~x~~",
        "a\\",
        "<http://x>",
        "![a](b)",
        "===",
    ],
)
def test_escaped_text_parses_to_itself(text):
    assert html.unescape(to_html(escaped(text))) == f"<p>{text}</p>\n"


def test_markdown_fits_in_a_comment():
    ranks = [Loading([1] * 2, epochs=10, rank=(rank, 16)).build(100 + 50 * rank) for rank in range(16)]
    for rank in ranks:
        rank.loader("Rows" * 1000)
    text = to_markdown(run_document(report_of(*ranks)))
    assert 30_000 < len(text) <= 65_536
    assert text.endswith("The rest is in `unstall report`.\n\n</details>\n")


def test_a_comparison_as_markdown(tmp_path, monkeypatch, capsys):
    runs = [save(tmp_path / str(ms), Loading([ms] * 100, workers=0).build()) for ms in (1, 12)]
    code, out, _ = command(monkeypatch, capsys, "compare", *runs, "--markdown", "--fail-slower-than", "10")
    assert code == 1
    assert to_html(out).startswith("<h2>Slower: 0.50x")
    assert "<td>input</td>" in to_html(out)


def test_the_published_schema_is_current():
    assert PUBLISHED.read_text() == report_schema() + "\n", "unstall report --schema > docs/report.schema.json"


def test_reports_fit_the_schema_and_a_wrong_one_does_not():
    schema = json.loads(report_schema())
    jsonschema.Draft202012Validator.check_schema(schema)
    validator, bare = jsonschema.Draft202012Validator(schema), Rank()
    bare.step()
    for rank in (bare, one_slow_batch(workers=0).build(), with_everything()):
        document = to_dict(report_of(rank))
        validator.validate(document)
        assert list(document) == schema["required"]
    document["findings"][0]["where"]["line"] = "20"
    assert not validator.is_valid(document)


LOGS_METRICS = """
import json, time
from unstall import metrics, step
while "train/steps_per_s" not in (found := metrics("train/")):
    time.sleep(0.01)
    step()
print(json.dumps(found))
"""


def test_a_job_reads_its_own_metrics_in_the_form_that_trackers_take(tmp_path):
    assert metrics() == {}
    done = run_unstall("run", "--", sys.executable, "-c", LOGS_METRICS, cwd=tmp_path)
    found = json.loads(done.stdout)
    assert 0 < found["train/steps_per_s"] < 200
    # MLflow is the strictest about names, and none of them takes None.
    assert all(re.fullmatch(r"train/[\w/]+", name) and math.isfinite(value) for name, value in found.items())
    assert {type(value) for value in found.values()} == {float}
