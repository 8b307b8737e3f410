"""The agent file, and the agent inside a checkpoint. No file is ever run as code."""

import json
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bimpala.envs.task import PROCGEN, Task
from bimpala.errors import InputError
from bimpala.nn.actor_critic import ACTIVATIONS, ActorCritic
from bimpala.nn.agent import Agent
from bimpala.nn.bilinear_impala import BilinearImpala
from bimpala.nn.impala import Impala
from bimpala.nn.mlp import MLP
from bimpala.nn.origin import Origin
from bimpala.policies import layouts, stable_baselines
from bimpala.policies.state_dicts import Saved, check_fit
from bimpala.storage.files import check_format
from bimpala.storage.paths import PathLike, as_path
from bimpala.storage.plain import plain
from bimpala.storage.tensors import fingerprint, foreign_tensors, is_safetensors, read_tensors, write_tensors
from bimpala.storage.torch_files import is_torch_file, more_than_data, not_weights, read_torch, read_torch_skipping

FORMAT = 5
KINDS: dict[str, Any] = {kind.__name__: kind for kind in (Agent, Impala, MLP, ActorCritic, BilinearImpala)}
_Structure = tuple[list[tuple[str, type, str]], set[str]]


def describe(network: nn.Module) -> dict[str, Any]:
    """An agent file's metadata. Of a network that none of ours can stand in for, it holds no options."""
    kind = kind_of(network)
    about = {"kind": kind, "network": kind and network.options}
    return plain({"format": FORMAT, **getattr(network, "origin", Origin()).stored(), **about})


def kind_of(network: Any) -> str | None:
    """The name of our class that computes, from the network's `options`, what it does."""
    kind = next((kind for kind in KINDS.values() if type(network).forward is kind.forward), None)
    if kind is None:
        return None
    expected = _structure_of_kind(kind, json.dumps(plain(network.options)))
    return kind.__name__ if _structure(network) == expected else None


@lru_cache(maxsize=64)  # a run asks at every save, and building a network takes longer than saving it
def _structure_of_kind(kind: Any, options: str) -> _Structure:
    with torch.device("meta"):
        return _structure(kind(**json.loads(options)))


def _structure(network: nn.Module) -> _Structure:
    """Its layers and the names of its weights, without any edits."""
    layers = [(name, type(layer), layer.extra_repr()) for name, layer in network.named_modules() if ".edit" not in name]
    return layers[1:], {name for name in network.state_dict() if ".edit." not in name}


def save(agent: nn.Module, path: PathLike) -> None:
    """Write an agent file, atomically.

    Args:
        agent: Any network. One that is not of our classes needs `into` to be loaded again.
        path: The file, usually named `.safetensors`.
    """
    # Copies, because safetensors refuses weights that share memory.
    write_tensors(as_path(path), {name: weight.clone() for name, weight in agent.state_dict().items()}, describe(agent))


def read_description(path: Path) -> dict[str, Any]:
    return read_tensors(path, "agent file", FORMAT, [])[1]


def saved_weights(path: Path) -> str:
    """The fingerprint of an agent file's weights, whatever its class of network."""
    return fingerprint(read_tensors(path, "agent file", FORMAT)[0])


def read_agent(path: Path, into: nn.Module | None) -> nn.Module:
    """The agent of an agent file, a checkpoint, or a file of weights that another program saved.

    A network that is built here is in eval mode. `into` stays in the mode that it has.
    """
    if stable_baselines.is_saved_model(path):
        if into is not None and not isinstance(into, ActorCritic):
            return restore(path, stable_baselines.read_weights(path), {}, into)
        weights, options = stable_baselines.read_model(path, ACTIVATIONS)
        return restore(path, weights, {"kind": ActorCritic.__name__, "network": options}, into)
    if is_torch_file(path) or path.suffix.lower() in (".ckpt", ".pt", ".pth"):
        content, skipped = read_torch_skipping(path)
        if isinstance(content, dict) and "bimpala_agent" in content:
            return checkpoint_agent(path, content, into)
        saved = Saved(path, content)
        if skipped and not saved:
            raise more_than_data(path, skipped)
        return _foreign_agent(path, saved, into)
    if (content := foreign_tensors(path)) is not None:
        return _foreign_agent(path, Saved(path, content), into)
    if is_safetensors(path):
        return restore(path, *read_tensors(path, "agent file", FORMAT), into)
    if path.suffix.lower() == ".safetensors":
        raise not_weights(path, "damaged: it does not begin like a safetensors file")
    raise not_weights(path, "no agent file, checkpoint, state dict or zip of Stable-Baselines3")


def _foreign_agent(path: Path, saved: Saved, into: nn.Module | None) -> nn.Module:
    if not saved:
        raise InputError(f"{path} holds no weights")
    if into is not None:
        return restore(path, saved.like(into.state_dict()), {}, into)
    weights, metadata, mode = layouts.recognise(saved)
    task = Task(PROCGEN, {"game": None, "mode": mode})  # what is None must be given before it plays
    return restore(path, weights, metadata | Origin(task).stored(), None)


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
        raise InputError(f"{path} does not hold a bimpala Agent: name its class with --into, or pass one as `into`")
    try:
        network = into
        if network is None:
            with torch.device("meta"):  # nothing is allocated on the file's word, and no random number is drawn
                network = KINDS[metadata.get("kind", "Agent")](**metadata["network"])
        check_fit(path, weights, network)
        network.load_state_dict({name: weight.clone() for name, weight in weights.items()}, assign=into is None)
    except (RuntimeError, TypeError, KeyError) as error:
        raise InputError(f"{path} does not fit the network: {' '.join(str(error).split())[:300]}") from error
    learnt = dict(network.named_parameters())
    for name, weight in weights.items():
        if weight.isnan().any() or (name in learnt and weight.isinf().any()):  # a buffer may be a mask of −inf
            raise InputError(f"{path} has weights that are not finite, in {name}, as after training that diverged")
    origin = Origin.from_stored(metadata)
    if metadata or not isinstance(getattr(network, "origin", None), Origin):  # bare weights say nothing of a game
        setattr(network, "origin", origin)  # noqa: B010 (a user's class declares no such attribute)
    return network.eval() if into is None else network


def read_checkpoint(path: Path) -> dict[str, Any]:
    checkpoint = read_torch(path)
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise InputError(f"{path} is not a checkpoint: it has no state_dict")
    return checkpoint
