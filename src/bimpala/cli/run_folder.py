"""Choosing and holding a run folder, so that no run is ever overwritten."""

import contextlib
import fcntl
import itertools
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bimpala.errors import InputError
from bimpala.settings import completed

#: Settings that may differ when a run is resumed, because the checkpoint does not depend on them.
_FREE_ON_RESUME = re.compile(
    r"(total_steps|checkpoint_seconds|threads|data\.workers|model\.compile|held_out|spectra|attention_maps"
    r"|trainer\.(max_\w+|accelerator|devices|precision|logger|enable_\w+|profiler|log_every_n_steps))(\.|$)"
)
#: All that a run leaves if it ends before its first step: the lock, and what Lightning's logger writes as it opens.
_OPENING = (".lock", ".partial-", "events.out.tfevents", "hparams.yaml")


def versions(config: str) -> dict[int, Path]:
    found = Path("logs", config).glob("version_*")
    return {int(number): path for path in found if (number := path.name.removeprefix("version_")).isdigit()}


def new_folder(config: str) -> Path:
    """Create the next `logs/<config>/version_<n>`. Runs that start together get different ones."""
    Path("logs", config).mkdir(parents=True, exist_ok=True)
    for number in itertools.count(max(versions(config), default=-1) + 1):
        folder = Path("logs", config, f"version_{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def latest_folder(config: str) -> Path:
    if not (found := versions(config)):
        raise InputError(f"there is no run under {Path('logs', config)} to resume: name one with --run_dir")
    return found[max(found)]


@contextlib.contextmanager
def claim(folder: Path, resume: bool) -> Iterator[None]:
    """Lock a folder that is empty or, to resume, a run. If training never starts, the folder is left free."""
    folder.mkdir(parents=True, exist_ok=True)
    config = folder / "config.yaml"
    is_run = config.exists() and any((folder / name).exists() for name in (".lock", "checkpoints/last.ckpt"))
    if is_run and not resume:
        raise InputError(f"{folder} already holds a run: continue it with --resume, or choose another --run_dir")
    opening = _OPENING if (folder / ".lock").exists() else ()
    if not is_run and any(not entry.name.startswith(opening) for entry in folder.iterdir()):
        raise InputError(f"{folder} is not empty: choose another --run_dir")
    with (folder / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # ends with the process, however that ends
        except BlockingIOError:
            raise InputError(f"{folder} is in use by a run that is still going") from None
        for scrap in folder.rglob(".partial-*"):
            scrap.unlink()
        try:
            yield
        except InputError:
            if not config.exists():
                for entry in folder.iterdir():
                    if entry.name.startswith(_OPENING):
                        entry.unlink()
                with contextlib.suppress(OSError):
                    folder.rmdir()
            raise


def start_over(folder: Path) -> None:
    """Clear the history of a run that stopped before its first checkpoint, and refuse one that has lost it."""
    if len(list(folder.glob("agents/*.safetensors"))) > 1:
        raise InputError(f"{folder} cannot be resumed: checkpoints/last.ckpt is missing")
    shutil.rmtree(folder / "history", ignore_errors=True)


def check_same_run(folder: Path, saved: dict[str, Any], given: dict[str, Any]) -> None:
    """Refuse to resume under other settings: the checkpoint would silently win over some, and break on others."""
    before, now = completed(saved), completed(given)
    # A setting that only one side names is an option that another release of a library added or dropped.
    changed = [key for key in before if key in now and before[key] != now[key] and not _FREE_ON_RESUME.match(key)]
    switched = [key for a, b in ((before, now), (now, before)) for key in a if a[key] is None and key not in b]
    changed += [
        key
        for key in switched
        if not _FREE_ON_RESUME.match(key) and any(other.startswith(f"{key}.") for other in before | now)
    ]
    if changed:
        key = changed[0]
        raise InputError(
            f"cannot resume {folder} with {key} = {now.get(key, 'on')}: the run has {before.get(key, 'it on')}. "
            f"To continue with the run's own settings, pass only --resume {folder}"
        )
