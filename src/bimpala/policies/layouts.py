"""The layouts in which the field saves its networks, and how each becomes one of ours."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bimpala.errors import InputError
from bimpala.policies.state_dicts import Saved, Weights


def _bilinear(weights: Weights) -> tuple[str, dict[str, Any]]:
    channels, _, kernel, _ = weights["stem.weight"].shape
    options = {"channels": channels, "kernel": kernel, "pool_size": kernel, "centre": False}
    return "Agent", options | {"bias": "fc.left.bias" in weights}


def _bilinear_impala(weights: Weights) -> tuple[str, dict[str, Any]]:
    """Each factor of its gates has a second bias, which is added to the first."""
    for name in [name for name in weights if name.endswith(".second_bias")]:
        first = name.replace("second_bias", "bias")
        weights[first] = weights[first] + weights.pop(name)
    return "BilinearImpala", _impala(weights)[1] | {"kernel": weights["stage0.conv.weight"].shape[-1]}


def _impala(weights: Weights) -> tuple[str, dict[str, Any]]:
    return "Impala", {"channels": [len(weights[f"stage{i}.conv.weight"]) for i in range(3)]}


@dataclass(frozen=True)
class _Layout:
    """One program's names for the weights.

    Attributes:
        mark: A key that no later layout has.
        network: From the renamed weights, our class and its options.
        renames: How its names become ours, one substitution after another.
        mode: ProcGen's mode in which that program trains. None if its agents are known in both.
    """

    source: str
    mark: str
    network: Callable[[Weights], tuple[str, dict[str, Any]]]
    renames: dict[str, Any]
    mode: str | None = "easy"


_AUTHORS = {
    r"^conv_seqs\.": "stage",
    r"res_block(\d)\.conv0": r"block\1.gate.left",
    r"res_block(\d)\.conv1": r"block\1.gate.right",
    "^hidden_fc1": "fc.left",
    "^hidden_fc2": "fc.right",
    "^(logits|value)_fc": r"\1",
}
_LAYOUTS = (
    _Layout(
        "the paper's bilinear_impala.py",
        "conv_seqs.0.res_block0.conv2.weight",
        _bilinear_impala,
        _AUTHORS
        | {
            r"res_block(\d)\.conv2": r"block\1.conv",
            r"res_block(\d)\.b_0": r"block\1.gate.left.second_bias",
            r"res_block(\d)\.b_1": r"block\1.gate.right.second_bias",
            "^bfc1": "fc.left.second_bias",
            "^bfc2": "fc.right.second_bias",
        },
    ),
    _Layout(
        "the paper's bilinear_impala_simplified.py", "hidden_fc2.weight", _bilinear, _AUTHORS | {r"^conv\.": "stem."}
    ),
    _Layout(
        "train-procgen-pytorch and procgen-tools",
        "fc_policy.weight",
        _impala,
        {
            r"(?<=\.)(block|res|conv)(\d)": lambda found: f"{found[1]}{int(found[2]) - 1}",  # they count from 1
            r"^embedder\.block": "stage",
            r"\.res": ".block",
            r"^embedder\.": "",
            "^fc_policy": "logits",
            "^fc_value": "value",
        },
        mode=None,
    ),
    _Layout(
        "CleanRL's ppo_procgen.py",
        "network.0.res_block0.conv0.weight",
        _impala,
        {r"^network\.5": "fc", r"^network\.": "stage", "res_": "", "^actor": "logits", "^critic": "value"},
    ),
)


def recognise(saved: Saved) -> tuple[Weights, dict[str, Any], str | None]:
    """The weights under our names, an agent file's metadata for them, and ProcGen's mode if that is known."""
    layout = next((layout for layout in _LAYOUTS if saved.has(layout.mark)), None)
    if layout is None:
        raise InputError(
            f"{saved.path} holds weights of a layout that bimpala does not know ({', '.join(saved.names[:3])}, …): "
            "name your network's class with --into, or pass an instance as `into`"
        )
    weights = {name: weight.float() for name, weight in saved.like([layout.mark]).items()}
    for pattern, replacement in layout.renames.items():
        weights = {re.sub(pattern, replacement, name): weight for name, weight in weights.items()}
    try:
        kind, options = layout.network(weights)
        actions, hidden = weights["logits.weight"].shape
    except (KeyError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{saved.path} is only like the layout of {layout.source} ({error!r}): name its class with --into"
        ) from error
    return weights, {"kind": kind, "network": options | {"hidden": hidden, "actions": actions}}, layout.mode
