"""Which words are plainly harmless, and which names announce a secret."""

from __future__ import annotations

import functools
import re

MASK = "***"

_LONGEST_NUMBER = 18
_LONGEST_WORD = 20
_LONGEST_CAMEL_CASE = 40
_LONGEST_FOLDER_ID = 12  # as in the names of temporary folders and of trackers' runs
_SHORTEST_TOKEN = 16

_RUN = re.compile(r"\\[abfnrtv]|\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|([^\W_]+)")  # a string's escapes are not part of a word
_PIECE = re.compile(r"[123][dD](?![a-z\d])|\d+(?:x\d+)*|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_HEXADECIMAL = re.compile(r"(?=.*\d)(?=.*[a-f])[0-9a-f]{8,}", re.IGNORECASE)
_UNPRONOUNCEABLE = re.compile(r"[^aeiouy]{6}|(.)\1{3}")
_SYLLABLES = re.compile(r"(?=.*[aeiouyAEIOU])[A-Za-z][a-z]{2,}")
_UNLIKE_A_WORD = re.compile(r"(?=[A-Z]{0,2}[AEIOU])[A-Z]{4}[a-z]{2}|(?i:.secret|secret[^s]|.passw|password[^s])")
_PASSWORD_MARKS = re.compile(
    r"[A-Za-z](?!![rsa]$)[!@#$^]+[A-Za-z]|[A-Za-z]\d+[A-Za-z]*(?!![rsa]$)[!#$^]|[A-Za-z][!#$^]\d|[A-Za-z]@\d{4}"
)
# Some services issue tokens whose parts could each pass for a word or a number.
ISSUED = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:gh[opsur]_|github_pat_|glpat-|xox[a-z]-|[sr]k_live_|[sr]k_test_|AKIA|ya29\.)\w{4}"
    r"|(?:hf_|npm_|sk-(?:\w+-)?)(?=[a-z]*[A-Z]{2}|[A-Za-z0-9]{16})\w{6}|(?:ASIA|AIza|eyJ|pypi-Ag)[\w-]{16})[\w.-]*"
)

_SECRET_PART = re.compile(r"passw|passphrase|passcode|secret|credential|authoriz|(?:api|access|private)key|cookie")
_SECRET_WORDS = frozenset(
    {"pass", "pwd", "pw", "auth", "oauth", "cred", "creds", "bearer", "login", "sig", "signature", "sas", "pat"}
    | {"jwt", "otp", "webhook", "sessionid", "pgpass", "dbpass", "sshpass", "psk"}
)
# In machine learning most tokens and keys are no secret. These words beside them tell which kind is meant.
_OF_A_SERVICE = frozenset({"api", "access", "private", "hf", "hub", "wandb", "aws", "refresh", "session", "ssh"})
_KINDS_OF_TOKEN = frozenset(
    {"eos", "bos", "eot", "pad", "padding", "unk", "sep", "cls", "mask", "special", "stop", "start", "end", "blank"}
    | {"instance", "class", "placeholder", "initializer", "modifier", "trigger", "prefix", "suffix", "abstraction"}
    | {"next", "last", "first", "per", "max", "min", "num", "n", "image", "audio", "video", "think", "fim"}
)
_KINDS_OF_KEY = frozenset(
    {"text", "label", "image", "img", "audio", "video", "caption", "prompt", "input", "output", "target", "content"}
    | {"sort", "group", "metric", "monitor", "loss", "column", "field", "feature", "state", "split", "query", "mask"}
)
# Where token or key is not the last word, as in `key_padding_mask`.
_OF_THE_DATA = (_KINDS_OF_TOKEN | _KINDS_OF_KEY).union(
    {"ids", "idx", "index", "type", "types", "dim", "len", "length", "size", "count", "level", "budget", "limit"},
    {"dropout", "embedding", "embeddings", "layer", "proj", "heads", "logits", "weight", "weights", "states", "past"},
    {"dataset", "loader", "sampler", "collator", "batch", "cache", "classification"},
)
# A name that ends so is about a secret, and does not hold it.
_ENDINGS = frozenset({"file", "path", "dir", "folder", "env", "name", "error", "columns"})


def is_plain(word: str, *, in_path: bool = False) -> bool:
    """Whether it is made only of numbers, short words and the marks between them."""
    if ISSUED.search(word) or _PASSWORD_MARKS.search(word) or _is_jumbled(word):
        return False
    return all(_is_plain_run(run) or (in_path and _is_folder_id(run)) for run in _RUN.findall(word) if run)


def is_identifier_like(word: str) -> bool:
    """A looser test for what code is called, where `MNISTDataset` and `bf16bf16_128x64` are ordinary."""
    if word.startswith(("_ZN", "triton_")):  # a C++ symbol, or a generated kernel
        return True
    return not (ISSUED.search(word) or _is_jumbled(word) or any(map(_is_random, _RUN.findall(word))))


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    words = [piece.lower() for piece in _PIECE.findall(name)]
    if not words or words[-1] in _ENDINGS:
        return False
    if _SECRET_PART.search("".join(words)):
        return True
    if not _OF_A_SERVICE.isdisjoint(words) and not {"token", "tokens", "key", "keys"}.isdisjoint(words):
        return True
    if not _SECRET_WORDS.isdisjoint(words) or words[-1] == "pin":
        return {"forward", "backward", "at"}.isdisjoint(words)  # forward_pass, pass_at_k
    if words[-1].endswith(("token", "key")):
        return (_KINDS_OF_KEY if words[-1].endswith("key") else _KINDS_OF_TOKEN).isdisjoint(words)
    return ("token" in words or "key" in words) and _OF_THE_DATA.isdisjoint(words) and words[-2:] != ["token", "id"]


def _is_plain_run(run: str) -> bool:
    """A run is the letters and digits between two marks. Its pieces part where the case changes or a number begins."""
    if not run.isascii():  # Issued secrets are ASCII, and some languages put no spaces between words.
        return not any(map(_is_random, re.findall(r"[A-Za-z0-9]+", run)))
    pieces = _PIECE.findall(run)
    if len(run) <= 6 or (len(run) == 7 and len(pieces) <= 4):  # AdamW, 8x7B, MSELoss
        return True
    if _HEXADECIMAL.fullmatch(run) or _UNLIKE_A_WORD.search(run) or not all(map(_is_word, pieces)):
        return False
    if len(pieces) == 1 or (len(run) == 8 and len(pieces) <= 4):  # wav2vec2
        return True
    in_words = sum(len(piece) for piece in pieces if _SYLLABLES.fullmatch(piece))
    numbers = sum(piece[0].isdigit() for piece in pieces)
    if len(run) < _SHORTEST_TOKEN:  # imagenet21k, MobileNetV3
        return numbers <= 1 and (len(pieces) <= 3 or in_words >= 0.6 * len(run))
    is_camel_case = in_words >= 0.75 * len(run) and len(run) >= (3.5 if len(run) < 24 else 4.5) * len(pieces)
    return is_camel_case and numbers <= 1 and len(run) <= _LONGEST_CAMEL_CASE


def _is_word(piece: str) -> bool:
    if piece[0].isdigit():
        return len(piece) <= _LONGEST_NUMBER
    if len(piece) <= 8:
        return True
    letters = piece.lower()
    has_vowels = sum(map(letters.count, "aeiouy")) >= (0.2 if len(piece) <= 12 else 0.28) * len(piece)
    is_usual = sum(map(letters.count, "jkqvxz")) < 3 and not _UNPRONOUNCEABLE.search(letters)
    return has_vowels and is_usual and len(piece) <= _LONGEST_WORD


def _is_folder_id(run: str) -> bool:
    return len(run) <= _LONGEST_FOLDER_ID and run == run.lower()


def _is_jumbled(word: str) -> bool:
    """Whether case and digits alternate as they do in base64, whose marks may cut it into harmless-looking runs."""
    if len(word) < _SHORTEST_TOKEN or word == word.lower():
        return False
    changes = sum(max(0, len(_PIECE.findall(run)) - 1) for run in _RUN.findall(word))
    return changes >= 0.28 * len(word)


def _is_random(run: str) -> bool:
    if len(run) < _SHORTEST_TOKEN or not run.isascii():
        return False
    pieces = _PIECE.findall(run)
    odd = sum(len(piece) for piece in pieces if not _is_word(piece) or (len(piece) < 3 and not piece.isupper()))
    numbers = sum(piece[0].isdigit() for piece in pieces)
    return bool(_HEXADECIMAL.fullmatch(run)) or numbers > 2 or odd > 0.5 * len(run) or len(run) < 3 * len(pieces)
