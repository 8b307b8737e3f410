"""Where a sweep's runs train: in this process, in a few others, or on a cluster."""

import contextlib
import json
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium

from bimpala.envs.workers import Worker
from bimpala.errors import InputError, RunError, first_line
from bimpala.hardware.allocator import keep_freed_memory
from bimpala.run import Run
from bimpala.storage.files import write_bytes
from bimpala.training.fitting import train
from bimpala.training.request import Request


@dataclass(frozen=True)
class Job:
    """One run. Calling it trains that to its end, and gives the reason if it could not.

    Attributes:
        steps: Its length, in environment steps.
        output: The file to which it prints.
        task: Gymnasium's entry for its task, which only this process may have registered.
    """

    run: Run
    request: Request
    steps: int
    output: Path
    task: gymnasium.envs.registration.EnvSpec | None

    def __call__(self) -> str | None:
        if self.task is not None:
            gymnasium.registry.setdefault(self.task.id, self.task)
        self.output.parent.mkdir(exist_ok=True)
        start = time.process_time()
        with self.output.open("a", buffering=1) as file, printing_to(file):
            try:
                train(self.request)
                seconds = {"format": 1, "cpu_seconds": time.process_time() - start}
                write_bytes(self.run.finished_file, json.dumps(seconds).encode())
            except Exception as error:
                traceback.print_exc()
                ours = isinstance(error, InputError | RunError)
                return str(error) if ours else f"{type(error).__name__}: {first_line(error)}"
            finally:
                if "wandb" in sys.modules:  # Lightning leaves its run open, and would log the next one into it
                    sys.modules["wandb"].finish()
        return None

    def checkpoint(self) -> Any:
        """When a job runs out of time, submitit queues what this returns. The run then goes on from its checkpoint."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


Outcomes = Generator[tuple[Job, str | None], None, None]  # each job as it ends, with the reason if it failed


@contextlib.contextmanager
def printing_to(file: Any) -> Iterator[None]:
    with contextlib.redirect_stdout(file), contextlib.redirect_stderr(file):
        yield


def in_this_process(jobs: Sequence[Job]) -> Outcomes:
    for job in jobs:
        yield job, job()


def in_workers(jobs: Sequence[Job], count: int) -> Outcomes:
    """A worker trains one run after another, so that it imports torch only once. One that dies is replaced."""
    lifeline, held_open = os.pipe()
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    started: list[Worker] = []

    def start_worker() -> Worker:
        started.append(worker := Worker("its process", partial(_Hand, lifeline), [lifeline]))
        return worker

    def do(job: Job) -> tuple[Job, str | None]:
        worker = idle.get()
        try:
            worker.ask("do", job)
            return job, worker.answer()
        except RunError as error:
            worker = start_worker()
            return job, str(error)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(count)
    try:
        for _ in range(min(count, len(jobs))):
            idle.put(start_worker())
        for done in as_completed([threads.submit(do, job) for job in jobs]):
            yield done.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        os.close(held_open)
        for worker in list(started):
            worker.process.kill()
        threads.shutdown()
        for worker in started:
            worker.close()
        os.close(lifeline)


class _Hand:
    """What a worker holds. It ends the worker when the sweep's end of a pipe closes, as it does however that ends."""

    def __init__(self, lifeline: int) -> None:
        keep_freed_memory()
        threading.Thread(target=self._end_with, args=[lifeline], daemon=True).start()

    def _end_with(self, lifeline: int) -> None:
        os.read(lifeline, 1)
        os._exit(1)

    def do(self, job: Job) -> str | None:
        return job()


def cluster(options: Mapping[str, Any], folder: Path, at_once: int | None) -> Any:
    """submitit's executor. `cluster: local` among the options runs the jobs on this machine, all at once."""
    try:
        import submitit
    except ImportError as error:
        raise InputError("`slurm` needs submitit: pip install 'bimpala[slurm]'") from error
    parameters: dict[str, Any] = dict(options) | ({"slurm_array_parallelism": at_once} if at_once else {})
    try:
        executor = submitit.AutoExecutor(folder, cluster=parameters.pop("cluster", "slurm"))
        executor.update_parameters(**parameters)
    except (RuntimeError, NameError, ValueError, AssertionError) as error:
        raise InputError(f"submitit cannot use these `slurm` options here: {error}") from error
    return executor


def on_cluster(jobs: Sequence[Job], executor: Any) -> Outcomes:
    from submitit.helpers import as_completed as as_they_end

    waiting = dict(zip(executor.submit_array(jobs), jobs, strict=True)) if jobs else {}
    try:
        for submitted in as_they_end(list(waiting), poll_frequency=1):
            job = waiting.pop(submitted)
            yield job, first_line(error) if (error := submitted.exception()) else submitted.result()
    finally:
        for submitted in waiting:
            submitted.cancel(check=False)
