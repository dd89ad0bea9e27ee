"""What all frameworks need to change the words of a claim."""

from __future__ import annotations

import dataclasses
from typing import Any

from unstall.diagnosis.finding import Claim

NEEDS_MORE_HANDS = ("no_workers", "sample_cpu", "sample_io", "collate")
DEEPER = 4  # how many times further ahead a library is told to read


def with_fix(claim: Claim, text: str, *evidence: str, **changes: Any) -> Claim:
    fix = dataclasses.replace(claim.fix, text=text, **changes)
    return dataclasses.replace(claim, evidence=[*claim.evidence, *evidence], fix=fix)


def and_also(claim: Claim, advice: str, *evidence: str) -> Claim:
    return with_fix(claim, f"{claim.fix.text.rstrip('.')}. {advice}", *evidence)
