"""A figure as a PDF file for a paper."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure


def write_pdf(figure: Figure, file: Path) -> None:
    """Save a figure with TrueType fonts, since many publishers refuse Matplotlib's usual Type 3.

    Args:
        figure: Any Matplotlib figure.
        file: The PDF file to write.
    """
    with rc_context({"pdf.fonttype": 42}):
        figure.savefig(file, format="pdf", metadata={"CreationDate": None})
