"""Looking at a folder, and doing to it what `place` decides."""

import contextlib
import fcntl
import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

from bimpala.errors import InputError
from bimpala.run import curves
from bimpala.run.folder import Run
from bimpala.run.placement import Action, Holds, Start, place
from bimpala.storage.files import write_bytes

#: All that a run leaves if it ends before its first step: the lock, and what Lightning's logger writes as it opens.
_OPENING = (".lock", ".partial-", "events.out.tfevents", "hparams.yaml")


def survey(run: Run) -> Holds:
    """What a folder holds, apart from whether a run is going on in it."""
    if run.config_file.exists() and (run.lock_file.exists() or run.checkpoint.exists()):
        if run.checkpoint.exists():
            return Holds.RUN
        return Holds.RUN_WITHOUT_CHECKPOINT if len(run.saved_agents()) > 1 else Holds.BEGUN_RUN
    if run.exists() or run.curves_file.exists() or run.saved_agents():
        return Holds.LOOKALIKES
    opening = _OPENING if run.lock_file.exists() else ()
    entries = run.path.iterdir() if run.path.exists() else ()
    return Holds.NOTHING if all(entry.name.startswith(opening) for entry in entries) else Holds.OTHER_FILES


@contextlib.contextmanager
def claimed(folder: Run, start: Start, *, exact: bool) -> Iterator[tuple[Run, Action]]:
    """The run to write, locked against other processes. If training never starts, a free folder is left free."""
    with contextlib.ExitStack() as stack:
        placement = place(survey(folder), start, exact=exact)
        if placement.action is not Action.REFUSE and not placement.inside:
            # Another process may have been quicker, so the look that counts comes after taking the lock.
            placement = place(survey(folder) if take_lock(folder, stack) else Holds.RUNNING, start, exact=exact)
        if placement.action is Action.REFUSE:
            raise InputError(placement.reason.format(folder=folder))
        run = folder
        if placement.inside:
            stack.close()
            run = Run.new(folder.path / "runs")
            take_lock(run, stack)
        try:
            write_bytes(run.path / ".partial-room", bytes(2**20))  # a logger's thread would not say it as well
            (run.path / ".partial-room").unlink()
            if placement.action in (Action.RESUME, Action.START_OVER):
                _remove_scraps(run)
            yield run, placement.action
        except (InputError, OSError):
            if exact and not run.config_file.exists():
                _free(run)
            raise


def set_history_aside(run: Run) -> None:
    if run.history.exists():
        names = (run.path / f"history-abandoned-{number}" for number in itertools.count())
        run.history.rename(next(name for name in names if not name.exists()))


def copy_history(source: Run, run: Run) -> None:
    """Copy what a run has learnt from, so that training can go on in another from one of its checkpoints."""
    for name in ("history", "agents"):
        if (source.path / name).is_dir():
            shutil.copytree(source.path / name, run.path / name, dirs_exist_ok=True)
    curves.write(run.curves_file, source.curves)


def take_lock(run: Run, stack: contextlib.ExitStack) -> bool:
    """Whether the lock was free. It ends with this process, however that ends."""
    run.path.mkdir(parents=True, exist_ok=True)
    try:
        fcntl.flock(stack.enter_context(run.lock_file.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _remove_scraps(run: Run) -> None:
    """Those of writes that a kill cut short. Other runs may be at work in folders within this one."""
    folders: list[Path] = [run.path, run.checkpoint.parent, run.path / "agents", *run.history.glob("*/rank*")]
    for folder in folders:
        for scrap in folder.glob(".partial-*"):
            scrap.unlink()


def _free(run: Run) -> None:
    for entry in run.path.iterdir():
        if entry.name.startswith(_OPENING):
            entry.unlink()
    with contextlib.suppress(OSError):
        run.path.rmdir()
