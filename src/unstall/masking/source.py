"""Masks the strings and comments in Python source, and leaves the code around them as it is.

The standard tokenizer will not do: it refuses a lone line or one that was cut short, and splits f-strings by version.
"""

from __future__ import annotations

import bisect
import functools
import keyword
import re
from collections.abc import Sequence
from dataclasses import dataclass

from unstall.masking.text import USER_OPTIONS, mask_file, mask_message, mask_name, mask_secret, mask_text
from unstall.masking.words import MASK, is_identifier_like, is_plain, is_secret_name

_STRING = (
    r"(?P<opening>[rRbBfFuUtT]{0,2}(?P<quote>(?P<triple>\"{3}|'{3})|[\"']))"
    r"(?P<text>(?:\\[\s\S]?|(?!(?P=quote))(?(triple)[^\\]|[^\\\n]))*)(?P<closing>(?P=quote))?"
)
_TOKEN = re.compile(rf"{_STRING}|(?P<comment>#.*)|(?P<word>\w+)|[=!<>]=|\\\n|\n|\S")
_STRUCTURE = re.compile(rf"{_STRING}|#.*|\\\n|[\n()\[\]{{}}]")
_LITERAL = re.compile(rf"(?<!\w){_STRING}")
_ENDS_A_STRING = re.compile(r"(?:(?!\"{3}|'{3}).)*(?:\"{3}|'{3})(?=\s*(?:[),.%\]}]|$))")
_OPENS_A_STRING = re.compile(r"(?:^|[=(,\[{+]|\breturn)\s*[rRbBfF]{0,2}(?:\"{3}|'{3})")
_PLACE = re.compile(r'[ |]+File ".*", line \d+')
_NAME = re.compile(r"-{0,2}[A-Za-z_][\w.-]*")
_WORKS_ON_DATA = re.compile(r"(?:token|key).|signature", re.IGNORECASE)  # TokenStream(...), but not set_token(...)
_LOOKUPS = frozenset({"get", "getenv", "pop", "setdefault"})
_EVERYDAY = frozenset({"key", "token", "pass"})  # as in `if key == "loss"` and `["query", "key", "value"]`

# What dynamo itself puts in quotes: the name of a tensor, a type, an attribute or a variable.
_TENSOR_GUARD = re.compile(
    r"(?P<start>[^'\"]*(?:tensor|type of) ')(?P<source>.*?)(?P<rest>' (?:\w+ )*(?:mismatch|to be).*)"
)
_BEFORE_A_NAME = re.compile(r"(?:[\w\])]\[|<class |hasattr\([^,]*, )$")


@dataclass
class _Scope:
    """What is between two brackets, or a whole statement."""

    inherited: str = ""  # the secret-like name that all of it is under
    is_lookup: bool = False  # its first string is a key
    named: str = ""  # a secret-like name in the current item
    under: str = ""  # that name, once a value for it has begun
    option: str = ""  # a secret-like name among the items so far, which a later `default=` is for
    follows_user: bool = False  # the last string was an option that takes USER:PASSWORD


def mask_line(lines: Sequence[str], number: int) -> str:
    """Line `number` of a file, from 1. The lines before it tell if it begins in a string or under a secret's name."""
    if not 0 < number <= len(lines):
        return ""
    starts = _statement_starts(tuple(lines))
    first = starts[bisect.bisect_right(starts, number - 1) - 1]
    statement = "\n".join(line.rstrip("\n") for line in lines[first:number])
    return _mask_code(statement).rpartition("\n")[2].strip()


@functools.lru_cache(maxsize=4096)
def mask_source(line: str) -> str:
    """For a line whose file is not at hand."""
    ending = _ENDS_A_STRING.match(line)
    if ending and len(re.findall("\"{3}|'{3}", line)) % 2 and not _OPENS_A_STRING.search(ending[0]):
        return mask_text(ending[0]) + _mask_code(line[ending.end() :])
    return _mask_code(line)


def mask_guard(guard: str) -> str:
    """For why torch.compile compiled again. A string that a guard compares with is the job's data, however plain."""
    if found := _TENSOR_GUARD.fullmatch(guard):
        return mask_name(found["start"]) + mask_guard(found["source"]) + mask_name(found["rest"])

    def mask_literal(found: re.Match[str]) -> str:
        text = found["text"]
        is_name = _BEFORE_A_NAME.search(guard, 0, found.start()) and _NAME.fullmatch(text) and is_identifier_like(text)
        return found[0] if is_name else found["opening"] + MASK + (found["closing"] or "")

    return _mask_code(_LITERAL.sub(mask_literal, guard))


def mask_traceback(text: str) -> str:
    """Also for a message that may hold a traceback, as those from a loader's workers do."""
    masked, is_code = [], False
    for line in text.split("\n"):
        is_place = bool(_PLACE.match(line))
        is_code = is_place or (is_code and line.lstrip(" |") != line)
        masked.append((mask_file if is_place else mask_source if is_code else mask_message)(line))
    return "\n".join(masked)


@functools.lru_cache(maxsize=16)
def _statement_starts(lines: tuple[str, ...]) -> list[int]:
    starts, line, depth = [0], 0, 0
    for found in _STRUCTURE.finditer("\n".join(line.rstrip("\n") for line in lines)):
        token = found[0]
        line += token.count("\n")
        depth = max(0, depth + (token in "([{") - (token in ")]}"))
        if token == "\n" and not depth:
            starts.append(line)
    return starts


def _mask_code(code: str) -> str:
    scopes, previous = [_Scope()], ""

    def mask_token(found: re.Match[str]) -> str:
        nonlocal previous
        token, scope, before = found[0], scopes[-1], previous
        if found["comment"]:
            return _mask_comment(token)
        previous = before if token == "\n" and len(scopes) > 1 else token
        if found["quote"]:
            text = _mask_string(found["text"], scope, is_key=scope.is_lookup and before in "([")
            return found["opening"] + text + (found["closing"] or "")
        if found["word"]:
            return _mask_word(token, scope)
        _follow(token, before, scopes)
        return token

    return _TOKEN.sub(mask_token, code)


def _follow(mark: str, before: str, scopes: list[_Scope]) -> None:
    """Keeps track of which secret-like name, if any, the next value is under."""
    scope, follows_a_value = scopes[-1], before[-1:].isalnum() or before.endswith(("_", "]", ")"))
    if mark in "([{":
        is_call = mark == "(" and before.isidentifier() and not _WORKS_ON_DATA.search(before)
        called = before if is_call and is_secret_name(before) else ""
        is_lookup = (
            before in _LOOKUPS if mark == "(" else mark == "[" and follows_a_value and not keyword.iskeyword(before)
        )
        scopes.append(_Scope(scope.under or scope.inherited or called, is_lookup))
    elif mark in ")]}" and len(scopes) > 1:
        if scopes.pop().is_lookup and before.endswith(("'", '"')):  # environ["HF_TOKEN"] = ..., getenv("KEY") or ...
            scopes[-1].named = scopes[-1].named or scope.named
    elif mark in ("==", "!=") and scope.named.lower() in _EVERYDAY:
        scope.named = ""
    elif mark in ("=", ":", "==", "!="):
        scope.under = scope.under or scope.named
    elif mark == "," and len(scopes) > 1:  # setdefault("HF_TOKEN", ...) and ["--password", ...]
        is_pair = before.endswith(("'", '"')) and not scope.under and scope.named != "key"
        scope.named, scope.under = "", scope.named if is_pair else ""
    elif mark == ";" or (mark == "\n" and len(scopes) == 1):
        scope.named = scope.under = ""


def _mask_word(word: str, scope: _Scope) -> str:
    if word.isdecimal() and (name := scope.under or scope.inherited):
        return word if name.lower() in _EVERYDAY and len(word) < 6 else mask_secret(name, word)
    if (word == "lambda" and scope.under == "key") or (word == "in" and not scope.under):  # a sort, a loop
        scope.named = scope.under = ""
    elif word == "or" and scope.named.lower() not in _EVERYDAY:
        scope.under = scope.under or scope.named
    elif word == "default" and scope.option:
        scope.named = scope.option
    elif is_secret_name(word):
        scope.named = word
    return word if is_identifier_like(word) else MASK


def _mask_string(text: str, scope: _Scope, is_key: bool) -> str:
    name, is_name = scope.under or scope.inherited, _NAME.fullmatch(text) and is_plain(text)
    if is_name and is_secret_name(text):
        scope.named = scope.option = text
    if scope.follows_user and ":" in text:  # ["curl", "-u", "me:abc"]
        name = "password"
    scope.follows_user = text in USER_OPTIONS
    if name and not (is_key and is_name):
        return "\n".join(mask_secret(name, line) for line in text.split("\n"))
    if (start := re.search(r"([\w-]+)[=: ]\s*$", text)) and is_secret_name(start[1]):  # "Bearer " + ...
        scope.under = start[1]
    return mask_text(text)


def _mask_comment(comment: str) -> str:
    """People write a secret down in any words, so a comment that mentions one is not kept."""
    words = re.findall(r"[\w-]+", comment)
    mentions = {word.lower() for word in words if is_secret_name(word)}
    is_prose = len(words) > 2 and "is" not in words and re.fullmatch(r"#+ ?[A-Z]?[a-z ,.']*", comment)
    return f"# {MASK}" if mentions and not (is_prose and mentions <= _EVERYDAY) else mask_text(comment)
