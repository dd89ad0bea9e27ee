"""What is known of a loader's storage, in words."""

from __future__ import annotations

from collections.abc import Iterator

from unstall.analysis.loaders.storage import Place, Storage
from unstall.wording import figure, percent, size

_PLACES = {
    "disk": "the local disk",
    "network": "the network mount",
    "fuse": "the FUSE mount",
    "socket": "a socket",
    "pipe": "a pipe from another program",
    "process": "another program",
    "mapped": "a memory-mapped file",
    "lock": "a lock or another thread",
    "sleep": "a sleep",
}
_LIMITS = {
    "latency": "A read is no faster when fewer workers read, so the store is slow to answer, and more workers help.",
    "bandwidth": "Reads are faster when fewer workers read, so the store is saturated, and more workers do not help.",
    "unknown": "Whether the store can serve more workers at once cannot be told from this run.",
}
SMALLEST_PLACE_SHARE = 0.15
# Less than this may be only the workers' queues.
SMALLEST_RATE = 200e3
FEWEST_OPENS = 0.1
EPOCHS_NAMED = 3


def place_name(place: Place) -> str:
    return f"{_PLACES.get(place.kind, place.kind)} {place.mount}".strip()


def storage_evidence(storage: Storage) -> Iterator[str]:
    if places := [
        f"{place_name(each)} ({percent(each.share)})" for each in storage.places if each.share >= SMALLEST_PLACE_SHARE
    ]:
        yield f"It is blocked on {' and '.join(places)}."
    figures = []
    if (storage.read_bytes_per_s or 0) >= SMALLEST_RATE:
        figures.append(f"reads {size(storage.read_bytes_per_s)}/s from files")
        if storage.read_per_byte_delivered:
            figures.append(f"{figure(storage.read_per_byte_delivered)} bytes for each byte delivered")
    if (storage.opens_per_sample or 0) >= FEWEST_OPENS:
        figures.append(f"opens {figure(storage.opens_per_sample)} files a sample")
    if figures:
        yield f"It {', '.join(figures)}."
    if figures and any(place.kind in ("disk", "mapped") for place in storage.places):
        epochs = [each for each in storage.epochs[:EPOCHS_NAMED] if each.read_bytes or each.disk_bytes]
        shares = [
            f"{percent(each.disk_bytes / max(each.read_bytes, each.disk_bytes))} in epoch {each.number}"
            for each in epochs
        ]
        yield f"From the disk and not the page cache: {', '.join(shares)}."
    yield _LIMITS[storage.limit]
