"""Worker processes that each hold one object and call its methods.

A worker is a new interpreter, since ProcGen and torch do not survive a fork. It never imports the user's script, so no
script needs a main guard: classes that the script defines travel by value. A worker sleeps on its pipe between calls,
and ends when that closes, which also happens when its parent is killed.
"""

import contextlib
import json
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle

from bimpala.errors import InputError, RunError, first_line

_PROGRAM = (
    "import json, signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = json.loads(sys.argv[1]); "
    "from bimpala.envs.workers import serve; serve(int(sys.argv[2]))"
)


class Worker:
    """Holds what `make()` returns there. The file descriptors in `shared` stay open for it."""

    def __init__(self, name: str, make: Callable[[], object], shared: Sequence[int]) -> None:
        self.name = name
        try:
            recipe = cloudpickle.dumps(make)
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(f"the environment cannot go to a worker ({first_line(error)}): use 0 workers") from error
        self._pipe, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-c", _PROGRAM, json.dumps(list(map(str, sys.path))), str(theirs.fileno())]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno(), *shared])
        self._recipe: bytes | None = recipe  # sent with the first call, so that all workers start at once

    def ask(self, method: str, *arguments: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `answer` reports a dead worker
            self._pipe.send((self._recipe, method, arguments))
        self._recipe = None

    def answer(self) -> Any:
        try:
            reply = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise RunError(f"{self.name} died (exit code {self.process.wait()})") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        self._pipe.close()
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()


def serve(descriptor: int) -> None:
    """The whole life of a worker. It ignores Ctrl-C, which reaches the whole process group: the parent decides."""
    pipe = Connection(descriptor)
    held = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            recipe, method, arguments = pipe.recv()
            try:
                if recipe is not None:
                    held = pickle.loads(recipe)()
                reply = getattr(held, method)(*arguments)
            except (InputError, RunError) as error:
                reply = error
            except Exception as error:
                reply = RunError(f"an environment worker failed with {type(error).__name__}: {first_line(error)}")
            pipe.send(reply)
