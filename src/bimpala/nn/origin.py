"""What an agent was trained on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    """What an agent was trained on, and for how many environment steps.

    Attributes:
        game: None outside ProcGen.
        subclass: The name of a subclass of `ProcGen` that makes its own games, which may play differently.
        gymnasium_options: For a `Gymnasium` environment, its arguments as JSON.
    """

    game: str | None = None
    mode: str = "easy"
    backgrounds: bool = True
    steps: int = 0
    four_moves: bool = False
    max_size: int | None = None
    random_start: bool = False
    subclass: str | None = None
    corner_share: float | None = None
    min_size: int | None = None
    gymnasium_options: str | None = None
