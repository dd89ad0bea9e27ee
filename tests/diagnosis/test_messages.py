"""Many messages are rare, so each is checked against its template without being brought about."""

import ast
import re
import string
from pathlib import Path

import unstall
from unstall.analysis.ranks.hang import Doing
from unstall.messages import message
from unstall.results.wording import TEMPLATES, say
from unstall.results.wording.names import NAMES, TERMS
from unstall.settings import Setting
from unstall.timeline.model import Data


def messages_in_the_source():
    for path in Path(unstall.__file__).parent.rglob("*.py"):
        source = path.read_text()
        for call in ast.walk(ast.parse(source if "unstall.messages" in source else "")):
            if isinstance(call, ast.Call) and getattr(call.func, "id", None) == "message":
                key = call.args[0]
                for option in (key.body, key.orelse) if isinstance(key, ast.IfExp) else (key,):
                    yield option.value, {keyword.arg for keyword in call.keywords}


def test_every_message_has_a_template_that_it_fills_and_no_template_is_unused():
    found = list(messages_in_the_source())
    assert {key for key, _ in found} == set(TEMPLATES)
    for key, given in found:
        fields = {re.split(r"\W", name)[0] for _, name, _, _ in string.Formatter().parse(TEMPLATES[key]) if name}
        assert fields - set(TERMS) == given, key


def test_every_state_and_kind_of_data_has_a_name():
    assert (set(NAMES["doing"]), set(NAMES["data"])) == (set(Doing.__members__), set(Data.__members__))


def test_a_users_text_stays_text():
    assert say(message("loader.only", name="{cache}")) == "{cache} loader"


def test_advice_takes_a_frameworks_names():
    settings = message("fix.settings", settings=[Setting("num_workers", 4), Setting("in_order", False)])
    advice = message("fix.either", first=settings, second=message("handoff.pack"))
    assert say(advice).startswith("num_workers=4, in_order=False; or: Pack each batch into a few tensors in collate_fn")
    assert say(advice, ["transformers"]).startswith(
        "TrainingArguments(dataloader_num_workers=4, dataloader_in_order=False); or: "
        "Pack each batch into a few tensors in data_collator"
    )
