"""The device idles because of how the host drives it."""

from __future__ import annotations

from collections.abc import Iterator

from unstall.analysis.ledger import Bucket
from unstall.diagnosis.finding import Claim, Fix
from unstall.diagnosis.inquiry import Inquiry


def transfer(inquiry: Inquiry) -> Iterator[Claim]:
    copies = inquiry.claim_bucket(Bucket.transfer)
    lost = float(copies.lost.sum())
    yield Claim(
        "transfer",
        "The device waits for copies from the host",
        lost,
        inquiry.trainer.stacks.spread(copies.start, copies.end, copies.lost),
        [],
        Fix("pin_memory=True, and .to(device, non_blocking=True)", inquiry.gain_from_removing(lost, 0.5)),
    )


CAUSES = (transfer,)
