"""Every strategy that applies, tried against the best single checkpoint."""

from ckptstore.comparison.contest import compare
from ckptstore.comparison.result import Comparison, Gain, Row

__all__ = ["Comparison", "Gain", "Row", "compare"]
