"""Weights that other programs saved: finding them in a file, and knowing the layouts that the field uses."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from bimpala.errors import InputError

Weights = dict[str, Tensor]
_WRAPPERS = re.compile(r"(^|(?<=\.))(module|_orig_mod)\.")  # of DataParallel and of torch.compile


def _bilinear(weights: Weights) -> tuple[str, dict[str, Any]]:
    channels, _, kernel, _ = weights["stem.weight"].shape
    options = {"channels": channels, "kernel": kernel, "pool_size": kernel, "centre": False}
    return "Agent", options | {"bias": "fc.left.bias" in weights}


def _impala(weights: Weights) -> tuple[str, dict[str, Any]]:
    return "Impala", {"channels": [len(weights[f"stage{i}.conv.weight"]) for i in range(3)]}


#: By a key that only that layout has: its network, and how its names become ours, one substitution after another.
_LAYOUTS: dict[str, tuple[Callable[[Weights], tuple[str, dict[str, Any]]], dict[str, Any]]] = {
    "hidden_fc2.weight": (  # Narmeen07/RL_bilinear_experiments
        _bilinear,
        {
            r"^conv\.": "stem.",
            r"^conv_seqs\.(\d)\.res_block(\d)\.conv0": r"stage\1.block\2.gate.left",
            r"^conv_seqs\.(\d)\.res_block(\d)\.conv1": r"stage\1.block\2.gate.right",
            "^hidden_fc1": "fc.left",
            "^hidden_fc2": "fc.right",
            "^(logits|value)_fc": r"\1",
        },
    ),
    "fc_policy.weight": (  # train-procgen-pytorch and procgen-tools, which count from 1
        _impala,
        {
            r"(?<=\.)(block|res|conv)(\d)": lambda found: f"{found[1]}{int(found[2]) - 1}",
            r"^embedder\.block": "stage",
            r"\.res": ".block",
            r"^embedder\.": "",
            "^fc_policy": "logits",
            "^fc_value": "value",
        },
    ),
    "network.0.res_block0.conv0.weight": (  # CleanRL's ppo_procgen.py
        _impala,
        {r"^network\.5": "fc", r"^network\.": "stage", "res_": "", "^actor": "logits", "^critic": "value"},
    ),
}


def weights_in(path: Any, saved: Any, into: nn.Module | None) -> Weights:
    """A state dict, bare or under `model_state_dict` or `state_dict`, without the prefixes of wrappers."""
    for key in ("model_state_dict", "state_dict"):
        saved = saved.get(key, saved) if isinstance(saved, Mapping) else saved
    if not isinstance(saved, Mapping) or not saved or not all(isinstance(x, Tensor) for x in saved.values()):
        raise InputError(f"{path} holds no weights: neither a state dict, nor one under model_state_dict or state_dict")
    own = {_WRAPPERS.sub("", name): name for name in (into.state_dict() if into else ())}
    return {own.get(bare := _WRAPPERS.sub("", str(name)), bare): weight for name, weight in saved.items()}


def recognise(path: Any, weights: Weights) -> tuple[Weights, dict[str, Any]]:
    """The weights under our names, and an agent file's metadata for them."""
    if not (marks := _LAYOUTS.keys() & weights.keys()):
        raise InputError(
            f"{path} holds weights of a layout that bimpala does not know ({', '.join([*weights][:3])}, …): "
            "name your network's class with --into, or pass an instance as `into`"
        )
    network, renames = _LAYOUTS[min(marks)]
    for pattern, replacement in renames.items():
        weights = {re.sub(pattern, replacement, name): weight for name, weight in weights.items()}
    try:
        (kind, options), (actions, hidden) = network(weights), weights["logits.weight"].shape
    except (KeyError, ValueError, TypeError) as error:
        raise InputError(f"{path} is only like a known layout ({error!r}): name its class with --into") from error
    weights = {name: weight.float() for name, weight in weights.items()}
    return weights, {"kind": kind, "network": options | {"hidden": hidden, "actions": actions}}


def check_fit(path: Any, weights: Mapping[str, Tensor], network: nn.Module) -> None:
    """Name the keys and shapes that differ. A gate makes room for the weights of an edit by itself."""
    given, own = (
        {name: list(x.shape) for name, x in state.items() if ".edit." not in name and isinstance(x, Tensor)}
        for state in (weights, network.state_dict())
    )
    kinds = {
        "other shapes": [
            f"{k} is {given[k]} in the file and {own[k]} in the network" for k in own if given.get(k, own[k]) != own[k]
        ],
        "missing from the file": [f"{name} {shape}" for name, shape in own.items() if name not in given],
        "not in the network": [f"{name} {shape}" for name, shape in given.items() if name not in own],
    }
    if faults := [
        f"{kind}: {', '.join(names[:4])}{f' and {len(names) - 4} more' * (len(names) > 4)}"
        for kind, names in kinds.items()
        if names
    ]:
        raise InputError(f"{path} does not fit the network; {'; '.join(faults)}")
