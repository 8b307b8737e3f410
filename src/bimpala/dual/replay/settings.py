"""What a snapshot says besides its tensors: all that decides what an update computes, down to its rounding."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch

from bimpala.envs.task import Task
from bimpala.errors import InputError
from bimpala.hardware.devices import cpu_features, cpu_name
from bimpala.run import formats

FORMAT = formats.TAPE
_KERNEL_CHOICES = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS", "MKL_CBWR")


@dataclass(frozen=True)
class Settings:
    """
    Attributes:
        run: The fingerprint of the weights with which the tape began.
        step: The optimiser steps before the snapshot.
        procgen: The package that drew the frames.
        given_levels: Whether episodes were given their levels, as under level replay.
        obstacle: Why the run cannot be replayed, if it cannot.
        module: The name of the class that trained, and `own_loss` whether a replay needs an instance of it.
        optimised: The names of the optimiser's parameters. None means all.
        tapped: The layers that a recorder watched, which changes how a compiler fuses.
        arithmetic, processor: See the functions of those names. None in tapes from before they were kept.
    """

    run: str
    step: int
    task: Task | None
    procgen: str | None
    ranks: int
    num_envs: int
    rollout_steps: int
    max_episode_steps: int | None
    given_levels: bool
    obstacle: str | None
    loss: dict[str, float]
    module: str
    own_loss: bool
    optimised: list[str] | None
    optimizer: dict[str, Any] | None
    gradient_clip: float | None
    precision: str
    compiled: bool
    keeps_casts: bool
    deterministic: bool
    tf32: bool
    matmul: str
    tapped: list[str]
    device: str
    threads: int
    arithmetic: str | None
    processor: str | None
    machine: str

    def header(self) -> dict[str, Any]:
        return {"format": FORMAT, **vars(self), "task": self.task and self.task.stored()}

    @classmethod
    def read(cls, header: Mapping[str, Any]) -> "Settings":
        try:
            known = formats.tape_header(header)
            known["task"] = known["task"] and Task.from_stored(known["task"])
            return cls(**{field.name: known[field.name] for field in fields(cls)})
        except KeyError as error:
            raise InputError(f"a snapshot of the tape is damaged: it lacks {error}") from error


def arithmetic(device: torch.device, threads: int) -> str:
    """The library, the kind of device and the threads, which decide how sums round."""
    if device.type == "cuda":
        return f"torch {torch.__version__}, {torch.cuda.get_device_name(device)}"
    capability = torch.backends.cpu.get_cpu_capability()
    return f"torch {torch.__version__}, {cpu_name()}, {capability}, {threads} threads"


def processor(device: torch.device) -> str:
    """What else chooses kernels. Virtual machines give many kinds of CPU the same name."""
    if device.type == "cuda":
        return f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
    chosen = [f"{name}={os.environ[name]}" for name in _KERNEL_CHOICES if name in os.environ]
    return ", ".join([cpu_features(), *chosen])
