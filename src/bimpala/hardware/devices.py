"""Choosing a device, and working on it: threads beside the main one, and compiling."""

import contextlib
import os
import shutil
import sysconfig
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bimpala.errors import InputError
from bimpala.hardware.tf32 import allow_in_convolutions


def find_device(name: str | torch.device) -> torch.device:
    """The device that `name` spells: cpu, cuda or cuda:<number>."""
    kind, colon, number = str(name).strip().lower().partition(":")
    if kind not in ("cpu", "cuda") or (colon and not number.isdecimal()):
        raise InputError(f"unknown device {str(name)!r}; choose cpu, cuda, or a GPU by its number, as in cuda:1")
    if kind == "cpu":
        return torch.device("cpu")
    if int(number or 0) >= (count := torch.cuda.device_count()):
        raise InputError(f"there is no device {name}: torch {torch.__version__} finds {count} GPUs")
    allow_in_convolutions(False)  # it would round convolutions to three digits
    return torch.device("cuda", int(number) if colon else torch.cuda.current_device())


def cpu_name() -> str:
    """The CPU's model. Virtual machines give many kinds of CPU the same name."""
    return torch.cpu.get_capabilities().get("cpu_name") or "an unnamed CPU"


def cpu_features() -> str:
    """The CPU's architecture, instruction sets and cache sizes, by which libraries choose their kernels."""
    found = torch.cpu.get_capabilities()
    instructions = sorted(name for name, value in found.items() if value is True)
    caches = [f"{name}={value}" for name, value in sorted(found.items()) if "cache" in name]
    return " ".join([found["architecture"], *instructions, *caches])


def background(name: str, device: torch.device) -> ThreadPoolExecutor:
    """One thread that works on `device`. A plain one starts on GPU 0, and would take memory there from every rank."""
    return ThreadPoolExecutor(1, name, partial(torch.cuda.set_device, device) if device.type == "cuda" else None)


@contextlib.contextmanager
def deterministic(on: bool = True) -> Iterator[None]:
    """Kernels that always round alike, on which resuming and replay depend. Where torch has none, it warns."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    settings: Any = torch.utils.deterministic
    was_on = torch.are_deterministic_algorithms_enabled()
    warned = torch.is_deterministic_algorithms_warn_only_enabled()
    filled = settings.fill_uninitialized_memory
    timed = torch.backends.cudnn.benchmark
    torch.use_deterministic_algorithms(on, warn_only=warned or not was_on)
    settings.fill_uninitialized_memory = False  # or every new buffer would be filled with NaN, at a cost in speed
    torch.backends.cudnn.benchmark = timed and not on
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=warned)
        settings.fill_uninitialized_memory = filled
        torch.backends.cudnn.benchmark = timed


def compile_exactly(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile`, keeping every rounding to bfloat16.

    By default the compiler drops a cast that is followed by a cast back, and then a layer's recorded input is not the
    one that it was trained on.
    """
    return torch.compile(function, dynamic=False, options={"emulate_precision_casts": True})


def check_compiler(device: torch.device) -> None:
    """Refuse to compile without the tools, which torch would miss only at the first step, in a long traceback."""
    variable, usual = ("CC", ("gcc", "clang")) if device.type == "cuda" else ("CXX", ("g++",))
    names = [os.environ[variable]] if os.environ.get(variable) else usual
    way_out = "or train more slowly with --model.compile false"
    if not any(map(shutil.which, names)):
        raise InputError(
            f"torch.compile needs a compiler, and there is no {' or '.join(names)}: "
            f"apt-get install build-essential, name one in ${variable}, {way_out}"
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise InputError(
            f"torch.compile needs Python's headers, and {sysconfig.get_path('include')} has no Python.h: "
            f"apt-get install python{sysconfig.get_python_version()}-dev, {way_out}"
        )
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (7, 0):
        raise InputError(
            f"{torch.cuda.get_device_name(device)} is too old for torch.compile: use --model.compile false"
        )
