"""From paired measurements to intervals and a verdict. Each level is one sample, with a random control of its own."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bimpala.display.words import MEASURES, intervention_name
from bimpala.results import intervals
from bimpala.results.intervals import Estimate

CAUSAL = "causal"
UNUSED = "not used"
DECODABLE = "decodable, but not used"
UNSPECIFIC = "no more than random"
SLIGHT = "little more than random"
RIVALLED = "a random set does as much"
OPPOSITE = "opposite effect"
INCONCLUSIVE = "inconclusive"
# The probe's own output is no behaviour, so for it these stand for CAUSAL and UNUSED.
CARRIES = "carries the probe output"
DOES_NOT_CARRY = "does not carry the probe output"
_Z = 1.959964


@dataclass(frozen=True)
class Effect:
    """One measure under one intervention, with 95% intervals over levels.

    Attributes:
        intervention: removal, patching or steering.
        target: What was removed, patched or added.
        measure: probe_output, policy, solved or reached.
        baseline: The measure without intervention.
        treated: With it.
        control: With a random intervention of the same size.
        effect: From baseline to treated. It is positive if the measure moved as it should when the concept is used.
        excess: From control to treated, with the same sign.
        margin: The least effect that counts.
    """

    intervention: str
    target: str
    measure: str
    baseline: Estimate
    treated: Estimate
    control: Estimate
    effect: Estimate
    excess: Estimate
    margin: float
    verdict: str

    @property
    def title(self) -> str:
        """What was done and what was measured, in words."""
        return f"{intervention_name(self.intervention, self.target)}: {MEASURES[self.intervention, self.measure]}"


def judge(
    names: tuple[str, str, str],
    baseline: ArrayLike,
    treated: ArrayLike,
    control: ArrayLike,
    *,
    rises: bool,
    margin: float,
    decodable: bool,
    ceiling: float = 1.0,
    limits: intervals.Limits = intervals.UNLIMITED,
) -> Effect:
    """Compare three measurements of each level.

    Args:
        rises: Which way the intervention should move them.
        decodable: Whether the intervention changed a concept that a probe reads, so that no effect means it is unused.
        ceiling: How high a share could be expected to rise.
        limits: The least and the most that a measurement can be.
    """
    samples = [np.asarray(sample) for sample in (baseline, treated, control)]
    counted = samples[0].dtype == bool
    sign = 1.0 if rises else -1.0
    low, high = limits
    level: Any = intervals.share if counted else partial(intervals.mean, limits=limits)
    difference: Any = paired_share if counted else partial(intervals.mean, limits=(low - high, high - low))
    before, after, random = map(level, samples)
    effect, excess = (difference(sign * samples[1] - sign * other) for other in (samples[0], samples[2]))
    # An agent that never reaches the cheese cannot reach it less often, and that shows nothing.
    has_room = not counted or (ceiling - before.mean if rises else before.mean) >= 2 * margin

    verdict = INCONCLUSIVE
    if min(effect.low, excess.low) > 0 and min(effect.mean, excess.mean) >= margin:
        verdict = CAUSAL
    elif -margin < effect.low and effect.high < margin:
        if has_room:
            verdict = DECODABLE if decodable else UNUSED
    elif effect.high < 0 and effect.mean <= -margin:
        verdict = OPPOSITE
    elif effect.low > 0 and excess.high < margin:
        verdict = SLIGHT if excess.low > 0 else UNSPECIFIC
    return Effect(*names, before, after, random, effect, excess, margin, verdict)


def paired_share(changes: np.ndarray) -> Estimate:
    """The mean of paired changes of −1, 0 or 1, with Bonett and Price's interval, which has width when all are 0.

    >>> f"{paired_share(np.zeros(98)):.2f}"
    '0.00 [-0.03, 0.03]'
    """
    count = len(changes) + 2
    net = float(changes.sum())
    changed = float(np.abs(changes).sum()) + 2
    half = _Z * math.sqrt(changed - net**2 / count) / count
    return Estimate(float(changes.mean()), max(net / count - half, -1), min(net / count + half, 1))
