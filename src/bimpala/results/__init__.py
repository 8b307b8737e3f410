"""What all results share: intervals, and being printed, drawn and saved."""

from bimpala.results.intervals import Estimate
from bimpala.results.result import Figures, Files, Result
from bimpala.results.serialising import UNSAVED

__all__ = ["UNSAVED", "Estimate", "Figures", "Files", "Result"]
