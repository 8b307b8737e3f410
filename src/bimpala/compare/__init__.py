"""Several runs side by side: learning curves, scores with intervals over seeds, and the eigenvectors that recur."""

from bimpala.compare.comparison import Comparison, Group
from bimpala.compare.curves import compare_runs
from bimpala.compare.matching import Match, match_eigenvectors

__all__ = ["Comparison", "Group", "Match", "compare_runs", "match_eigenvectors"]
