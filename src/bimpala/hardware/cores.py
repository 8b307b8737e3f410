"""How many cores this process can keep busy, and how much memory it can take."""

import resource
from pathlib import Path, PurePosixPath


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if a container limits its CPU time."""
    import joblib  # not at the top, since every environment worker imports this module

    return joblib.cpu_count()


def usable_memory(root: Path = Path("/")) -> int:
    """In bytes: the machine's, or less if `ulimit`, a container or a job scheduler says so."""
    import psutil

    ulimits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    limits = [psutil.virtual_memory().total, *ulimits, *_cgroup_limits(root)]
    return min(limit for limit in limits if limit > 0)


def _cgroup_limits(root: Path) -> list[int]:
    """The limits on memory of this process's control groups, and of all above them. Only Linux has any."""
    listing = root / "proc/self/cgroup"
    if not listing.exists():
        return []
    files = []
    for line in listing.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        own = PurePosixPath(name.lstrip("/"))
        for group in (own, *own.parents):
            if not controllers:  # version 2 of cgroups
                files.append(root / "sys/fs/cgroup" / group / "memory.max")
            elif "memory" in controllers.split(","):
                files.append(root / "sys/fs/cgroup/memory" / group / "memory.limit_in_bytes")
    texts = [file.read_text().strip() for file in files if file.exists()]
    return [int(text) for text in texts if text.isdigit()]
