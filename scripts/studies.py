"""A study as named jobs, each run in a process of its own and saved, so that the study continues where it stopped."""

import contextlib
import io
import json
import multiprocessing
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any

import torch

import bimpala
from bimpala.cli.allocator import keep_freed_memory
from bimpala.display.progress import progress
from bimpala.storage.files import write_bytes

Job = Callable[..., Any]  # takes the study's options, its own name and its arguments, and returns plain data


class Study(contextlib.AbstractContextManager):
    """`options` has `out`, the folder, and `jobs`, how many run at a time. `recipe` decides the results."""

    def __init__(self, options: Any, recipe: dict[str, Any]) -> None:
        file = options.out / "recipe.json"
        if file.exists() and json.loads(file.read_bytes()) != recipe:
            raise bimpala.InputError(f"{options.out} holds a study with other settings: choose another --out")
        write_bytes(file, json.dumps(recipe).encode())
        self.options = options
        self._pool = futures.ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"))

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def do(self, what: str, job: Job, jobs: dict[str, tuple[Any, ...]]) -> dict[str, Any]:
        """Each named job's result. Those that are saved are not done again."""
        files = {name: self.options.out / "results" / f"{job.__name__}-{name}.json" for name in jobs}
        left = [name for name in jobs if not files[name].exists()]
        coming = [self._pool.submit(_work, job, files[name], self.options, name, *jobs[name]) for name in left]
        for done in progress(futures.as_completed(coming), what, total=len(coming)):
            done.result()
        return {name: json.loads(file.read_bytes()) for name, file in files.items()}


def _work(job: Job, file: Path, *arguments: Any) -> None:
    keep_freed_memory()
    torch.set_num_threads(1)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        result = job(*arguments)
    write_bytes(file, json.dumps(result).encode())
