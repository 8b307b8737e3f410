"""What `places` finds. It is apart so that environments can use it without loading torch."""

from typing import NamedTuple


class Line(NamedTuple):
    """The rows, or the columns, of maps that have `side` of them: the first one's centre, and the step to the next."""

    side: int
    first: float
    step: float
