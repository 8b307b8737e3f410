"""Several runs side by side: learning curves, scores with intervals over seeds, and the eigenvectors that recur."""

from bimpala.compare.curves import Comparison, Group, compare_runs
from bimpala.compare.matching import Match, match_eigenvectors

__all__ = ["Comparison", "Group", "Match", "compare_runs", "match_eigenvectors"]
