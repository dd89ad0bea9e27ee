"""Hides credentials and samples' text, because runs get shared. docs/reference.md gives the rules.

A value is kept only if it is plainly harmless and is under no secret-like name. Masking twice changes nothing more.
Every layer may import this package, so it uses only the standard library.
"""

from unstall.masking.source import mask_guard, mask_line, mask_source, mask_traceback
from unstall.masking.text import mask_command, mask_file, mask_message, mask_name, mask_text
from unstall.masking.words import MASK

__all__ = [
    "MASK",
    "mask_command",
    "mask_file",
    "mask_guard",
    "mask_line",
    "mask_message",
    "mask_name",
    "mask_source",
    "mask_text",
    "mask_traceback",
]
