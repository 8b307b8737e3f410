"""Python commands in processes of their own, without the seconds that each would spend importing Lightning."""

import contextlib
import gc
import os
import runpy
import signal
import stat
import subprocess
import sys
import traceback
from functools import partial
from pathlib import Path

import torch


class Forked(subprocess.Popen):
    """Like `Popen`, but a script, `-m` or `-c` for this Python runs in a fork of this process.

    It inherits every import, so it cannot show what a program imports, or how the interpreter ends.
    """

    def __init__(self, args, **options):
        words = [] if isinstance(args, str) else [str(word) for word in args]
        is_python = words[:1] == [sys.executable] and (words[1] in ("-m", "-c") or words[1].endswith(".py"))
        can_fork = sys.platform == "linux" and not torch.cuda.is_available()  # neither CUDA nor macOS survives a fork
        if is_python and can_fork and not options.get("pass_fds"):
            options["preexec_fn"] = partial(_run_and_exit, words[1:], options.get("env"))
            options["restore_signals"] = False
        super().__init__(args, **options)


def _run_and_exit(words, environment):
    """`Popen` calls this in the child, when it has set up the streams and the session. It never gets to `exec`."""
    status = 1
    try:
        _let_go_of_pipes()
        _start_afresh(environment)
        _run(*words)
        status = 0
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            status = int(stop.code or 0)
        else:
            print(stop.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)  # the exit handlers are the parent's, and would delete its temporary folders


def _let_go_of_pipes():
    """`Popen` waits until one of them closes. Their numbers stay taken, since objects of the parent still hold them."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in [int(path.name) for path in Path("/dev/fd").iterdir()]:
        with contextlib.suppress(OSError):  # the listing's own has closed
            if descriptor > 2 and stat.S_ISFIFO(os.fstat(descriptor).st_mode):
                os.dup2(nowhere, descriptor)


def _start_afresh(environment):
    gc.freeze()  # the parent's garbage is for the parent to finalise
    gc.enable()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stdout = os.fdopen(1, "w", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False)
    if environment is not None:
        os.environ.clear()
        os.environ.update(environment)
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))


def _run(first, *rest):
    if first == "-m":
        sys.argv = list(rest)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = ["-c", *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv = [first, *rest]
        sys.path.insert(0, str(Path(first).parent))
        runpy.run_path(first, run_name="__main__")
