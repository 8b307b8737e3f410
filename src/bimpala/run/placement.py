"""What a `fit` does to a folder. `place` alone decides that, for the command and for a user's own Trainer.

Only RESUME and START_OVER write where a run is, and both continue that very run. Every other way leaves it as it is.
"""

from dataclasses import dataclass
from enum import Enum, auto


class Holds(Enum):
    """What is in the folder."""

    NOTHING = auto()
    OTHER_FILES = auto()  # none of which has a name that a run needs
    LOOKALIKES = auto()  # files with such names that are no run, as another program's config.yaml
    BEGUN_RUN = auto()  # stopped before its first checkpoint
    RUN = auto()
    RUN_WITHOUT_CHECKPOINT = auto()
    RUNNING = auto()


class Start(Enum):
    """What training would start from."""

    NOTHING = auto()  # step 0, with whatever weights the network has
    RESUME = auto()  # --resume: wherever the folder's run stands
    TIP = auto()  # a checkpoint, or a trainer's second fit, that is where the folder's run stands, with its settings
    CHECKPOINT = auto()  # any other
    PARTIAL_CHECKPOINT = auto()  # saved in the middle of an iteration
    INTERRUPTED_TRAINER = auto()  # its last fit ended in the middle of an iteration
    SPENT_TRAINER = auto()  # it has trained other weights, or on other data


class Action(Enum):
    NEW = auto()
    RESUME = auto()
    START_OVER = auto()
    BRANCH = auto()  # a new run, with a copy of the checkpoint's history
    REFUSE = auto()


@dataclass(frozen=True)
class Placement:
    """`inside` puts the run in a new folder within the one given. `reason` is a template for `folder`."""

    action: Action
    inside: bool = False
    reason: str = ""


_UNUSABLE = {
    Start.PARTIAL_CHECKPOINT: "the checkpoint was saved in the middle of an iteration, whose samples it does not hold",
    Start.INTERRUPTED_TRAINER: "this trainer stopped in the middle of an iteration: to go on, pass the last checkpoint "
    "in {folder} as `ckpt_path`; to start again, make a new Trainer",
    Start.SPENT_TRAINER: "this trainer has already trained the run in {folder}, and the weights or the data are no "
    "longer that run's: make a new Trainer for a new run",
}
_IN_USE = "{folder} is in use by a run that is still going"


def place(holds: Holds, start: Start, *, exact: bool) -> Placement:
    """
    >>> place(Holds.RUN, Start.NOTHING, exact=False)
    Placement(action=<Action.NEW: 1>, inside=True, reason='')

    Args:
        exact: Whether the run must be in this very folder, as with --run_dir. A Trainer's root may hold several.
    """
    if start in _UNUSABLE:
        return _refuse(_UNUSABLE[start])
    if holds is Holds.RUNNING and (exact or start in (Start.RESUME, Start.TIP)):
        return _refuse(_IN_USE)
    if start is Start.TIP or (start, holds) == (Start.RESUME, Holds.RUN):
        return Placement(Action.RESUME)
    if (start, holds) == (Start.RESUME, Holds.BEGUN_RUN):
        return Placement(Action.START_OVER)
    if (start, holds) == (Start.RESUME, Holds.RUN_WITHOUT_CHECKPOINT):
        return _refuse("{folder} cannot be resumed: checkpoints/last.ckpt is missing")

    action = Action.BRANCH if start is Start.CHECKPOINT else Action.NEW
    if holds is Holds.NOTHING:
        return Placement(action)
    if not exact:
        return Placement(action, inside=holds is not Holds.OTHER_FILES)
    if holds in (Holds.OTHER_FILES, Holds.LOOKALIKES):
        return _refuse("{folder} is not empty: choose another --run_dir")
    return _refuse("{folder} already holds a run: continue it with --resume, or choose another --run_dir")


def _refuse(reason: str) -> Placement:
    return Placement(Action.REFUSE, reason=reason)
