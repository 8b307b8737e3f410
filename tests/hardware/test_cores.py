import os

import pytest

from bimpala.hardware.cores import usable_cores

VERSION_1 = {"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("listing", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "400000 100000\n"}, 4),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/pod/job\n", {"pod/cpu.max": "650000 100000\n", "pod/job/cpu.max": "900000 100000\n"}, 6),
        ("4:cpu,cpuacct:/docker/1\n3:memory:/\n", VERSION_1, 3),
        ("4:cpu,cpuacct:/\n", VERSION_1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, 64),
        (None, {}, 64),
    ],
)
def test_a_quota_on_cpu_time_limits_the_cores(tmp_path, monkeypatch, listing, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    written = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (written | ({"proc/self/cgroup": listing} if listing else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores
