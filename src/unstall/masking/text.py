"""Masks command lines, messages, names and other text with no grammar that we can count on."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence

from unstall.masking.words import ISSUED, MASK, is_identifier_like, is_plain, is_secret_name

USER_OPTIONS = ("-u", "-U", "--user", "--proxy-user", "--username", "--account")  # they may take USER:PASSWORD

_LONGEST_TEXT = 20_000
_LONGEST_MESSAGE = 2000

_URL = re.compile(r"(?<![\w+.-])[A-Za-z][\w+.-]*://[^\s\"'<>]*")
# A password may hold any mark, so all up to the last @ goes. Without a colon, only an @ in the host's part counts.
_USER_IN_URL = re.compile(r"(?<=://)(?:[^\s/:@\"']*:(?!\d+/)[^\s\"']*|(?!git@)[^\s/\"']+)(?=@)")
_USER_AND_PASSWORD = re.compile(r"(?<![^\s\"'=(,])([\w.-]+:)(?!//)[^\s\"'@]+(?=@\w)")
_QUERY_VALUE = re.compile(r"(?<=[?&#;])([\w.-]+=)?([^&#;]+)")
_NAMED = re.compile(
    r"(?<![\w.-])(?:(?P<name>[\w.-]+)(?:\\?[\"'])?\]?[ \t]*(?P<sign>=(?!=)|:(?!:|//))[ \t]*"
    r"|(?P<flag>--[\w.-]+|\w+_\w+(?= [^ ]{6}))[ \t]+(?!--))"
)
_QUOTED = r"\"(?:\\.|[^\"\\])*\"?|'(?:\\.|[^'\\])*'?"
_VALUE_AFTER = {
    "=": re.compile(rf"[rbf]?(?:{_QUOTED})|[\[{{(].*|(?:(?![&;,][\w.-]+=|[\"'](?!\w))\S)+"),
    ":": re.compile(rf"[rbf]?(?:{_QUOTED})|[\[{{(].*|(?:(?![\"'](?!\w)).)+"),  # a header's value has spaces
}
_IN_PROSE = re.compile(
    r"(?i)\b((?:bearer|password|passwd|passphrase|secret|login|api key|sshpass -p)[ \t]+(?:is[ \t]+)?"
    r"|(?:basic|token|key)[ \t]+(?:is[ \t]+)?(?=[\"']?[a-z]+\d)|(?:(?<=-)u|user)[ \t]+[\"']?[\w.@-]+:"
    r"|^(?:basic|token) (?=\S+$)|login\((?=[\"'])|(?<= -)p(?=[a-z]+\d))"
    r"([\"']?)[^\s\"'{=:(][^\s\"']*"
)
_WORD = re.compile(r"[^\s\"'`=,;:&?|()\[\]{}<>]+")
_PATH = re.compile(r"(?:~|\.{0,2})/.*|.*/.*\.\w{1,8}")
_TEMPORARY = re.compile(r"tmp\.\w{10}")  # from mktemp
_NO_SECRET = re.compile(r"(?i:true|false|none|null|yes|no|auto)|\W{0,3}|-?\d{1,3}(?:\.\d+)?|\$?\{[\w.]*\}|\$[A-Z_]+|%s")
_SPECIAL_TOKEN = re.compile(r"<[^\s<>]{1,24}>|\[[A-Z_]{1,12}\]")
_FLAG = re.compile(r"--[A-Za-z][\w.-]*|-[A-Za-z][a-z_-]*")
_SETTING = re.compile(r"([+~-]*[\w.-]+)=(.*)", re.DOTALL)
_IN_QUOTES = re.compile(rf"(?<!\w)b?({_QUOTED})")
_WORDS = re.compile(r"[^\W\d_]{2}\S*\s.*?[^\W\d_]{2}")


def mask_command(command: Sequence[str]) -> list[str]:
    masked, name, is_first_value = [], "", False
    for word in command:
        setting = _SETTING.fullmatch(word)
        is_option = word.startswith("--") or (not is_secret_name(name) and _FLAG.fullmatch(word))
        if not is_option and _is_secret_argument(name, word, is_first_value):
            masked.append(MASK)
        elif setting and is_secret_name(setting[1]):
            masked.append(f"{mask_text(setting[1])}={mask_secret(setting[1], setting[2])}")
        elif re.fullmatch(r"-p(?=.*[^a-z_-])[^\d=].{3,}", word):  # a password joined to its option
            masked.append(f"-p{MASK}")
        else:
            masked.append(mask_text(word))
        # Some parsers take a bare name and then its value, as in `WANDB.KEY abc` and `wandb login abc`.
        is_bare_name = masked[-1] != MASK and re.fullmatch(r"[\w.-]+(?<!\.py)(?<!\.sh)", word) and is_secret_name(word)
        is_first_value = bool(is_bare_name or _FLAG.fullmatch(word))
        name = word if is_first_value else name if name.startswith("--") and not setting else ""
    return masked


def mask_text(text: str) -> str:
    """For a value of the user's, or text that may hold some."""
    return _mask(text, _mask_word)


@functools.lru_cache(maxsize=4096)
def mask_name(name: str) -> str:
    """For what a span, class, layer, operator or kernel is called. Odd words stay, unless they look like a token."""
    return _mask(name, lambda word: word if is_identifier_like(word) else MASK)


def mask_message(message: str) -> str:
    """For an exception's message. A sentence in quotes is likely to be a sample."""

    def mask_quoted(found: re.Match[str]) -> str:
        return found[1][0] + MASK + found[1][0] if _WORDS.search(found[1]) else found[0]

    return mask_text(_IN_QUOTES.sub(mask_quoted, message[:_LONGEST_MESSAGE]))


@functools.lru_cache(maxsize=4096)
def mask_file(path: str) -> str:
    """For where code is. An editor must be able to open it, so a hash in a folder's name stays."""
    return mask_text(path) if "://" in path else ISSUED.sub(MASK, path)


def mask_secret(name: str, value: str) -> str:
    """For a value under a secret-like name."""
    is_special = "token" in name.lower() and _SPECIAL_TOKEN.fullmatch(value) and is_plain(value)
    return value if is_special or _NO_SECRET.fullmatch(value) else MASK


def _is_secret_argument(name: str, word: str, is_first_value: bool) -> bool:
    is_file = _PATH.fullmatch(word) or word.endswith((".py", ".sh", ".yaml", ".yml", ".json"))
    if name in USER_OPTIONS:
        return is_first_value and ":" in word
    if name in ("-p", "-P", "-k"):  # as often a port, a path or a count
        return not is_file and not re.fullmatch(r"[\d.]{1,5}", word)
    if word.endswith(".py") or (not is_first_value and (is_file or "=" in word)):
        return False
    return is_secret_name(name) and not re.fullmatch("-[A-Za-z]", word) and mask_secret(name, word) == MASK


def _mask(text: str, mask_word: Callable[[str], str]) -> str:
    if len(text) > _LONGEST_TEXT:
        return MASK + "\n" * text.count("\n")
    if "PRIVATE KEY" in text:
        return re.sub(r".+", MASK, text)
    text = _USER_AND_PASSWORD.sub(rf"\1{MASK}", _USER_IN_URL.sub(MASK, text))
    text = _IN_PROSE.sub(rf"\1\2{MASK}", _mask_named(_URL.sub(_mask_url, text)))
    return _WORD.sub(lambda found: mask_word(found[0]), text)


def _mask_url(found: re.Match[str]) -> str:
    """Signed addresses and webhooks carry their secret under any name, or none."""

    def mask_value(pair: re.Match[str]) -> str:
        is_harmless = re.fullmatch(r"[a-z_.-]{1,12}|[\d.-]{1,10}|\{[^{}]*\}|%s", pair[2])
        return pair[0] if is_harmless else (pair[1] or "") + MASK

    address, mark, query = found[0].partition("?" if "?" in found[0] else "#")
    return _WORD.sub(lambda word: _mask_word(word[0]), address) + _QUERY_VALUE.sub(mask_value, mark + query)


def _mask_named(text: str) -> str:
    parts, done = [], 0
    for found in _NAMED.finditer(text):
        name = found["name"] or found["flag"]
        if found.start() < done or not is_secret_name(name):
            continue
        if value := _VALUE_AFTER[found["sign"] or "="].match(text, found.end()):
            opening, inner, closing = _unquote(value[0])
            parts += [text[done : value.start()], opening, mask_secret(name, inner), closing, "\n" * inner.count("\n")]
            done = value.end()
    return "".join([*parts, text[done:]])


def _unquote(value: str) -> tuple[str, str, str]:
    if quoted := re.fullmatch(r"([rbf]?([\"']))(.*?)(\2?)", value, re.DOTALL):
        return quoted[1], quoted[3], quoted[4]
    harmless = re.fullmatch(r"(True|False|None|true|false|null|\d{1,3}|\*\*\*)([,)}\]].*)", value)
    return ("", harmless[1], _mask_named(harmless[2])) if harmless else ("", value, "")


def _mask_word(word: str) -> str:
    if not _PATH.fullmatch(word):
        return word if is_plain(word) else MASK
    parts = word.split("/")
    return "/".join(
        part if _TEMPORARY.fullmatch(part) or is_plain(part.replace("@", " "), in_path=True) else MASK for part in parts
    )
