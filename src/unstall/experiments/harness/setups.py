"""A DataLoader's settings by name, and which of two that are as fast is to be preferred."""

from __future__ import annotations

Settings = dict[str, int | bool]
# Times closer than this cannot be told apart.
NOISE = 0.03


def cost_of(settings: Settings) -> tuple[bool, int, int, bool]:
    """Giving up the order costs most, then processes, then queued batches."""
    return (
        not settings.get("in_order", True),
        settings["num_workers"],
        settings.get("prefetch_factor", 0),
        bool(settings.get("persistent_workers")),
    )
