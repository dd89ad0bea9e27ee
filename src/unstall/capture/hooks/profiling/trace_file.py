"""Writes a torch.profiler trace into the run, masked: the job's `record_function` may put anything in a name."""

from __future__ import annotations

import gzip
import json
import re
import tempfile
from pathlib import Path
from typing import Any

from unstall.masking import MASK, mask_name

# The profiler does not escape the quotes in an annotation's name, so that ends only where the next key begins.
_ANNOTATION = re.compile(r'(annotation",\s*"name": )"(.*?)"(?=,\s*"pid":)')
_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*"')


def export_masked(profile: Any, path: str) -> None:
    """torch exports only to a file, so that goes in a folder that nobody else can read, and is removed at once."""
    with tempfile.TemporaryDirectory(prefix="unstall-trace-") as folder:
        exported = Path(folder, "trace.json")
        profile.export_chrome_trace(str(exported))
        text = exported.read_text("utf-8", errors="replace")
    text = _STRING.sub(_mask_string, _ANNOTATION.sub(_escape_name, text))
    Path(path).write_bytes(gzip.compress(text.encode(), compresslevel=6))


def _escape_name(found: re.Match[str]) -> str:
    return found[0] if _STRING.fullmatch(f'"{found[2]}"') else found[1] + json.dumps(found[2])


def _mask_string(found: re.Match[str]) -> str:
    try:
        text = json.loads(found[0], strict=False) if "\\" in found[0] else found[0][1:-1]
    except ValueError:
        return json.dumps(MASK)
    masked = mask_name(text)
    return found[0] if masked == text else json.dumps(masked)
