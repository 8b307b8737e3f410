"""Taking a folder for a run. Nothing changes what an earlier training saved, except continuing that very run."""

import contextlib
import fcntl
import itertools
import shutil
from collections.abc import Iterator

from bimpala.errors import InputError
from bimpala.run import curves
from bimpala.run.folder import Run
from bimpala.storage.files import write_bytes

#: All that a run leaves if it ends before its first step: the lock, and what Lightning's logger writes as it opens.
_OPENING = (".lock", ".partial-", "events.out.tfevents", "hparams.yaml")


@contextlib.contextmanager
def claimed(run: Run, *, resume: bool) -> Iterator[Run]:
    """Lock this very folder, which must be empty or, to `resume`, hold a run. If training never starts, it is freed."""
    with contextlib.ExitStack() as stack:
        check_usable(run, resume)
        if not take_lock(run, stack):
            raise InputError(f"{run} is in use by a run that is still going")
        check_usable(run, resume)  # another process may have been quicker
        try:
            _check_room(run)
            _remove_scraps(run)
            yield run
        except (InputError, OSError):
            if not run.config_file.exists():
                _free(run)
            raise


@contextlib.contextmanager
def claimed_in(root: Run) -> Iterator[Run]:
    """Lock a trainer's root folder for a new run or, if a run's files are there, a new folder inside it."""
    with contextlib.ExitStack() as stack:
        run = root
        if _has_run_files(root) or not take_lock(root, stack) or _has_run_files(root):  # another may have been quicker
            stack.close()
            run = Run.new(root.path / "runs")
            take_lock(run, stack)
        _check_room(run)
        yield run


def take_lock(run: Run, stack: contextlib.ExitStack) -> bool:
    """Whether the lock was free. It ends with this process, however that ends."""
    run.path.mkdir(parents=True, exist_ok=True)
    try:
        fcntl.flock(stack.enter_context(run.lock_file.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def check_resumable(run: Run) -> None:
    """A run that stopped before its first checkpoint can start over. One that went further needs its checkpoint."""
    if not run.checkpoint.exists() and len(run.saved_agents()) > 1:
        raise InputError(f"{run} cannot be resumed: checkpoints/last.ckpt is missing")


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


def check_usable(run: Run, resume: bool, option: str = "--run_dir") -> None:
    """`option` is the one with which a user chooses another folder."""
    if run.config_file.exists() and (run.lock_file.exists() or run.checkpoint.exists()):
        if not resume:
            raise InputError(f"{run} already holds a run: continue it with --resume, or choose another {option}")
        return
    opening = _OPENING if run.lock_file.exists() else ()
    if run.path.exists() and not all(entry.name.startswith(opening) for entry in run.path.iterdir()):
        raise InputError(f"{run} is not empty: choose another {option}")


def _has_run_files(run: Run) -> bool:
    """They may also be another program's, of the same names."""
    return run.exists() or run.curves_file.exists() or run.met_file.exists() or bool(run.saved_agents())


def _check_room(run: Run) -> None:
    """Meet a full disk here, since a logger's thread would not say it as well."""
    write_bytes(run.path / ".partial-room", bytes(2**20))
    (run.path / ".partial-room").unlink()


def _remove_scraps(run: Run) -> None:
    """Those of writes that a kill cut short. Other runs may be at work in folders within this one."""
    for folder in [run.path, run.checkpoint.parent, run.path / "agents", *run.history.glob("*/rank*")]:
        for scrap in folder.glob(".partial-*"):
            scrap.unlink()


def _free(run: Run) -> None:
    for entry in run.path.iterdir():
        if entry.name.startswith(_OPENING):
            entry.unlink()
    with contextlib.suppress(OSError):
        run.path.rmdir()
