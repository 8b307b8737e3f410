"""Timing commands against each other, each in a process of its own."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

TURN_SECONDS = 0.25
# An agent of the default shape with 8 channels. It trains in one process, which a turn can stop whole.
PLAIN = f"--config={Path(__file__).parent.parent / 'tests' / 'plain.yaml'}"
#: Options that shrink any config to a moment's training, in one process.
TINY_FIT = ["--total_steps=64", "--data.num_envs=4", "--data.rollout_steps=8", "--data.minibatch_size=32"]
TINY_FIT += ["--data.workers=0", "--held_out=null", "--attention_maps=null", "--spectra=null"]


def parser(description):
    """Every benchmark takes `--tiny`, and the slow tests run each one that way."""
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("--tiny", action="store_true", help="only check that it runs: its figures mean nothing")
    return options


class Job:
    """Python with these arguments. Its clock starts once the file `after` exists, if one is given."""

    def __init__(self, *arguments, after=None):
        self.arguments, self.after = [sys.executable, *map(str, arguments)], after
        self.seconds, self.peak_gb, self.memory_gb, self.process = 0.0, 0.0, [], None

    def take_turn(self):
        """Run for one turn, and say whether there is more to do."""
        counts, start = self.after is None or self.after.exists(), time.perf_counter()
        if self.process is None:
            self.out, self.err = (tempfile.TemporaryFile("w+") for _ in range(2))  # noqa: SIM115
            self.process = subprocess.Popen(self.arguments, stdout=self.out, stderr=self.err)
        self.process.send_signal(signal.SIGCONT)
        try:
            self.process.wait(TURN_SECONDS)
        except subprocess.TimeoutExpired:
            self._read_memory()
        if counts or self.process.returncode is not None:  # a short job may start its clock and end in one turn
            self.seconds += time.perf_counter() - start
        if self.process.returncode is None:
            return True
        self.out.seek(0), self.err.seek(0)
        if self.process.returncode:
            raise SystemExit(self.err.read())
        self.stdout = self.out.read()
        return False

    def _read_memory(self):
        # The kernel's high-water mark. getrusage would include this process's own, from before the exec.
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        sizes = {line.split(":")[0]: int(line.split()[1]) * 1024 / 1e9 for line in lines if line.startswith("Vm")}
        if sizes:
            self.memory_gb.append(sizes["VmRSS"])
            self.peak_gb = sizes["VmHWM"]


def race(*jobs):
    """Run jobs in short turns, so that a machine whose speed wanders treats them alike. One job just runs."""
    running = list(jobs)
    try:
        while running:
            for job in list(running):
                if not job.take_turn():
                    running.remove(job)
                elif len(running) > 1:
                    job.process.send_signal(signal.SIGSTOP)
    finally:
        for job in running:
            if job.process is not None:
                job.process.kill()
    return jobs


def fit(folder, *options):
    """A training job, timed from its first step."""
    return Job("-m", "bimpala", "fit", "--run_dir", folder, *options, after=folder / "config.yaml")


def scalars(folder, tag):
    return EventAccumulator(os.fspath(folder), size_guidance={"scalars": 0}).Reload().Scalars(tag)


def folder_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
