"""An analysis as tables and sentences. They come from its saved data, so the terminal and the page say the same."""

from typing import TYPE_CHECKING

from bimpala.display import Table

if TYPE_CHECKING:
    from bimpala.analyses.results import Analysis


def summarise(analysis: "Analysis") -> list[Table | str]:
    """What the analysis's command prints, but for where it is saved."""
    return list(analysis.numbers.summary())
