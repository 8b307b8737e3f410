"""How many cores this process can keep busy, and how much memory it can take."""

import os
import resource
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or fewer if a container or a job scheduler limits its CPU time."""
    quotas = [quota for folder in _cgroups(root) if (quota := _quota(folder))]
    return max(1, int(min([len(os.sched_getaffinity(0)), *quotas])))


def usable_memory(root: Path = Path("/")) -> int:
    """In bytes: the machine's, or less if `ulimit`, a container or a job scheduler says so."""
    files = [folder / name for folder in _cgroups(root, "memory") for name in ("memory.max", "memory.limit_in_bytes")]
    limits = [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    limits += [
        limit for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA) if (limit := resource.getrlimit(kind)[0]) > 0
    ]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *limits])


def _cgroups(root: Path, kind: str = "cpu") -> list[Path]:
    """This process's control groups and all above them, since any of them can hold the limit."""
    listing, folders = root / "proc/self/cgroup", []
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or kind in controllers.split(","):
            own = PurePosixPath(name.lstrip("/"))
            folders += [root / "sys/fs/cgroup" / (kind if controllers else "") / part for part in (own, *own.parents)]
    return folders


def _quota(folder: Path) -> float | None:
    """In cores. Version 2 of cgroups keeps the quota and its period in one file, and version 1 in two."""
    files = [folder / name for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    words = [word for file in files if file.exists() for word in file.read_text().split()]
    return int(words[0]) / int(words[1]) if words and words[0] not in ("max", "-1") else None
