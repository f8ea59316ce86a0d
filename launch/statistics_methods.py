"""Intervals, the paired test and its correction, on plain numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

ALPHA = 0.05
POWER = 0.8
MOST_SEEDS = 100
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Estimate:
    """A mean with Student's 95% interval. One value has no deviation and no interval."""

    mean: float
    count: int
    deviation: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        return cls(float(np.mean(values)), len(values), float(np.std(values, ddof=1)) if len(values) > 1 else None)

    @property
    def margin(self) -> float | None:
        if self.deviation is None:
            return None
        return float(special.stdtrit(self.count - 1, 1 - ALPHA / 2)) * self.deviation / math.sqrt(self.count)

    @property
    def interval(self) -> tuple[float, float] | tuple[None, None]:
        return (None, None) if (margin := self.margin) is None else (self.mean - margin, self.mean + margin)

    @property
    def varies(self) -> bool:
        return (self.deviation or 0) > _ROUNDING

    def text(self, sign: str = "") -> str:
        return f"{self.mean:{sign}z.4f}" + ("" if self.margin is None else f" ± {self.margin:.4f}")


def paired_test(values: Sequence[float], baseline: Sequence[float]) -> tuple[Estimate, float | None]:
    """The mean difference, and its two-sided p-value if there are two pairs or more."""
    difference = Estimate.of(np.subtract(values, baseline).tolist())
    if difference.deviation is None:
        return difference, None
    if difference.varies:
        t = difference.mean / difference.deviation * math.sqrt(difference.count)
        return difference, float(2 * special.stdtr(difference.count - 1, -abs(t)))
    # Accuracy moves in whole photos, so a few seeds often differ by just the same amount, and the paired test would
    # take that for certainty. The unpaired test stands in, or the sign test where neither side varies either.
    if (own := Estimate.of(values)).varies:
        assert own.deviation is not None
        t = difference.mean / own.deviation * math.sqrt(own.count / 2)
        return difference, float(2 * special.stdtr(2 * own.count - 2, -abs(t)))
    return difference, 2.0 ** (1 - difference.count) if abs(difference.mean) > _ROUNDING else 1.0


def holm(p_values: Sequence[float]) -> list[float]:
    """Corrected so that the chance of any false finding among them is at most the level that they are held to."""
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return [min(1.0, p) for p in corrected.tolist()]


def seeds_needed(difference: float, deviation: float, comparisons: int) -> int:
    """The pairs at which a true `difference` is found with chance `POWER`; `MOST_SEEDS + 1` stands for any more."""
    counts = np.arange(2, MOST_SEEDS + 1)
    critical = special.stdtrit(counts - 1, 1 - ALPHA / comparisons / 2)
    missed = special.nctdtr(counts - 1, abs(difference) / deviation * np.sqrt(counts), critical)
    enough = counts[np.nan_to_num(missed) <= 1 - POWER]  # SciPy gives NaN far out in the tail, where it is nearly 0.
    return int(enough[0]) if len(enough) else MOST_SEEDS + 1
