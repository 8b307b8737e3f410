"""The agent file, and the agent inside a checkpoint. No file is ever run as code."""

import zipfile
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bimpala.errors import InputError
from bimpala.files import check_format, plain, read_tensors, read_torch, write_tensors
from bimpala.nn.agent import Agent, Origin, options_of
from bimpala.paths import PathLike, as_path

FORMAT = 3


def describe(network: nn.Module) -> dict[str, Any]:
    """An agent file's metadata. Of a network that `Agent` cannot stand in for, it holds no options."""
    return plain({"format": FORMAT, **asdict(getattr(network, "origin", Origin())), "network": options_of(network)})


def save(agent: nn.Module, path: PathLike) -> None:
    """Write an agent file, atomically."""
    # Copies, because safetensors refuses weights that share memory.
    write_tensors(as_path(path), {name: weight.clone() for name, weight in agent.state_dict().items()}, describe(agent))


def read_description(path: Path) -> dict[str, Any]:
    return read_tensors(path, "agent file", FORMAT, [])[1]


def read_agent(path: Path, into: nn.Module | None) -> nn.Module:
    """The agent of an agent file or a checkpoint."""
    if zipfile.is_zipfile(path) or path.suffix == ".ckpt":
        return checkpoint_agent(path, read_checkpoint(path), into)
    return restore(path, *read_tensors(path, "agent file", FORMAT), into)


def checkpoint_agent(path: Any, checkpoint: Mapping[str, Any], into: nn.Module | None) -> nn.Module:
    metadata, state = checkpoint.get("bimpala_agent", {}), checkpoint["state_dict"]
    check_format(path, "checkpoint", metadata.get("format"), FORMAT)
    weights = {name.removeprefix("network."): state[name] for name in state if name.startswith("network.")}
    return restore(path, weights, metadata, into)


def restore(
    path: Path, weights: Mapping[str, Tensor], metadata: Mapping[str, Any], into: nn.Module | None
) -> nn.Module:
    """Build the network that `metadata` describes, or fill `into`. `path` names the source in errors."""
    if into is None and metadata.get("network") is None:
        raise InputError(f"{path} does not hold a bimpala Agent; in Python, pass an instance of its class as `into`")
    try:
        network = into
        if network is None:
            with torch.device("meta"):  # nothing is allocated on the file's word, and no random number is drawn
                network = Agent(**metadata["network"])
        network.load_state_dict({name: weight.clone() for name, weight in weights.items()}, assign=into is None)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{path} does not fit the network: {' '.join(str(error).split())[:300]}") from error
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise InputError(f"{path} is damaged: it has weights that are not finite")
    origin = Origin(**{field.name: metadata[field.name] for field in fields(Origin) if field.name in metadata})
    setattr(network, "origin", origin)  # noqa: B010 (a user's class declares no such attribute)
    return network.eval()


def read_checkpoint(path: Path) -> dict[str, Any]:
    checkpoint = read_torch(path)
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise InputError(f"{path} is not a checkpoint: it has no state_dict")
    return checkpoint
