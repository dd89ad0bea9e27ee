"""Whether this process is recording. `import unstall` loads this, so it imports nothing."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from unstall.capture.manual import Manual

# What `unstall.span` and its like report to. None while nothing records.
manual: Manual | None = None
