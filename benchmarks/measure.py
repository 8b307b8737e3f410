"""Running a command in a process of its own, for its time and its peak memory."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_gb: float
    memory_gb: list[float]  # resident memory, about twice a second
    stdout: str


def measure(*arguments):
    """Run Python with these arguments."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start, memory, peak = time.perf_counter(), [], 0.0
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=out, stderr=err)
        while process.poll() is None:
            # The kernel's high-water mark. getrusage would include this process's own, from before the exec.
            with open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
                fields = {line.split(":")[0]: line.split()[1] for line in status if line.startswith("Vm")}
            if "VmRSS" in fields:
                memory.append(int(fields["VmRSS"]) * 1024 / 1e9)
                peak = int(fields["VmHWM"]) * 1024 / 1e9
            time.sleep(0.1)
        seconds = time.perf_counter() - start
        out.seek(0), err.seek(0)
        if process.returncode:
            sys.exit(err.read())
        return Measured(seconds, peak, memory[::5], out.read())


def fit(folder, *options):
    return measure("-m", "bimpala", "fit", "--run_dir", folder, *options)


def scalars(folder, tag):
    return EventAccumulator(os.fspath(folder), size_guidance={"scalars": 0}).Reload().Scalars(tag)


def steps_per_second(folder, skip=2):
    """From a run's curves, leaving out the first iterations, which start workers and compile."""
    events = scalars(folder, "charts/SPS")[skip - 1 :]
    return (events[-1].step - events[0].step) / (events[-1].wall_time - events[0].wall_time)
