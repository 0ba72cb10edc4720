"""An axis: its range, its ticks and their labels."""

import math
from dataclasses import dataclass

import numpy as np

_SUFFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))
_LARGEST = 1e300  # Leaves room for the padding.


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    logarithmic: bool = False
    whole: bool = False

    @staticmethod
    def around(low: float, high: float, logarithmic: bool = False) -> "Axis":
        """With some room at each end, unless that would take values that are never negative below zero."""
        low, high = max(low, -_LARGEST), min(high, _LARGEST)
        if logarithmic:
            return Axis(low / 1.15, high * 1.15, True)
        padding = 0.06 * (high - low) if high - low > 1e-9 * abs(high) else 0.05 * abs(high) or 1.0
        return Axis(max(low - padding, 0.0) if low >= 0 else low - padding, high + padding)

    def fraction(self, values: np.ndarray | float) -> np.ndarray:
        """0 at the low end and 1 at the high."""
        if not self.logarithmic:
            return (np.asarray(values) - self.low) / (self.high - self.low)
        start = math.log(self.low)
        return (np.log(np.maximum(values, self.low / 10)) - start) / (math.log(self.high) - start)

    def ticks(self) -> list[tuple[float, str]]:
        if self.logarithmic:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            factors = (1, 2, 5) if len(powers) <= 4 else (1,)
            values = [factor * 10.0**power for power in powers[:: -(-len(powers) // 8)] for factor in factors]
            ticks = [(value, short(value)) for value in values if self.low <= value <= self.high]
            if len(ticks) >= 3 or self.high > 10 * self.low:  # A short range gets evenly spaced values instead.
                return ticks
        rough = (self.high - self.low) / 6
        unit = 10.0 ** math.floor(math.log10(rough))
        gap = max(next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= rough), float(self.whole))
        multiples = range(math.ceil(self.low / gap), math.floor(self.high / gap + 1e-9) + 1)
        return [(index * gap, short(index * gap, self.high)) for index in multiples]


def rounded(value: float) -> str:
    """To three digits: 1.23M."""
    return short(float(f"{value:.3g}"))


def short(value: float, magnitude: float | None = None) -> str:
    """25k or 3e-4. The labels of one axis share a `magnitude`, so that they are written alike."""
    size = abs(value if magnitude is None else magnitude)
    if value == 0:
        return "0"
    if not 1e-3 <= size < 1e15:
        mantissa, exponent = f"{value:.4e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    for unit, suffix in _SUFFIXES:
        if size >= (10 * unit if magnitude else unit):
            return f"{value / unit:g}{suffix}"
    return f"{value:,g}"
