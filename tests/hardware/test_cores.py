import os

import pytest

from bimpala.hardware.cores import usable_cores, usable_memory


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux binds a process to some cores")
def test_only_the_cores_that_the_process_is_bound_to_count(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3})
    assert usable_cores() == 1


@pytest.mark.parametrize(
    ("listing", "files", "limit"),
    [
        ("0::/\n", {"memory.max": "4000\n"}, 4000),
        ("0::/\n", {"memory.max": "max\n"}, None),
        ("0::/pod/job\n", {"pod/memory.max": "6000\n", "pod/job/memory.max": "9000\n"}, 6000),
        ("4:cpu,cpuacct:/\n3:memory:/docker/1\n", {"memory/memory.limit_in_bytes": "3000\n"}, 3000),
    ],
)
def test_a_control_group_limits_the_memory(tmp_path, listing, files, limit):
    unlimited = usable_memory(tmp_path)
    written = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (written | {"proc/self/cgroup": listing}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_memory(tmp_path) == (limit or unlimited) and unlimited > 10**8
