"""Reading the zip that Stable-Baselines3 saves, without that library.

`policy.pth` has the weights. `data` is JSON with pickles inside, and beside each pickle a description in plain text.
Only those descriptions are read. The statistics of `VecNormalize` are in a file of their own.
"""

import io
import json
import re
import zipfile
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bimpala.errors import InputError, first_line
from bimpala.policies.state_dicts import Weights
from bimpala.policies.vec_normalize import read_statistics

WEIGHTS_FILE = "policy.pth"
_MOST_BYTES = 2**31  # of a member, unpacked
_NAMES = {
    r"^features_extractor\.cnn\.": "features.",
    r"^features_extractor\.linear\.0\.": "features.7.",
    r"^vf_features_extractor\.cnn\.": "critic_features.",
    r"^vf_features_extractor\.linear\.0\.": "critic_features.7.",
    r"^mlp_extractor\.shared_net\.": "trunk.",
    r"^mlp_extractor\.policy_net\.": "actor.",
    r"^mlp_extractor\.value_net\.": "critic.",
    r"^action_net\.": "logits.",
    r"^value_net\.": "value.",
}
_OWN_CLASS = "in Python, load it with Stable-Baselines3 and take bimpala.dual.sb3.agent_of(model)"


def is_saved_model(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return WEIGHTS_FILE in archive.namelist()
    except (zipfile.BadZipFile, OSError):
        return False


def read_model(path: Path, activations: Collection[str]) -> tuple[Weights, dict[str, Any]]:
    """The weights and the options of an `ActorCritic`, which has these activations to choose from."""
    weights, data = _read(path)
    try:
        options = _options(path, weights, data, activations)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{path} has a {WEIGHTS_FILE}, but its `data` does not describe a policy: {error!r}"
        ) from error
    statistics = {f"normalise.{name}": x for name, x in _statistics(path, data).items()}
    if statistics and (shape := list(statistics["normalise.mean"].shape)) != options["shape"]:
        raise InputError(
            f"{path} takes observations of shape {options['shape']}, but its statistics have the shape {shape}. They "
            "are another model's, or frames were stacked after VecNormalize, which is not supported"
        )
    return _renamed(weights, options["shared"]) | statistics, options | {"normalise": bool(statistics)}


def read_weights(path: Path) -> Weights:
    """The weights under their own names, for a network of the user's."""
    weights, data = _read(path)
    if _statistics(path, data):
        raise InputError(f"{path} needs normalised observations, which `into` would not get: load it without `into`")
    return weights


def _statistics(path: Path, data: dict[str, Any]) -> Weights:
    """They are looked for where the RL Baselines3 Zoo puts them."""
    if data.get("_last_original_obs") is None:  # it is set only under VecNormalize
        return {}
    file = path.parent / path.stem / "vecnormalize.pkl"
    if not file.is_file():
        raise InputError(
            f"{path} was trained under VecNormalize, whose statistics are not in the zip: "
            f"put the file that VecNormalize.save wrote at {file}"
        )
    return read_statistics(file)


def _renamed(weights: Mapping[str, Tensor], shared: bool) -> Weights:
    """Under the names of `ActorCritic`. A policy lists its features three times."""
    repeats = ("pi_features_extractor.", "vf_features_extractor.") if shared else "pi_features_extractor."
    found = {name: weight for name, weight in weights.items() if not name.startswith(repeats)}
    for pattern, replacement in _NAMES.items():
        found = {re.sub(pattern, replacement, name): weight for name, weight in found.items()}
    return found


def sizes(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """The options of `ActorCritic` that a policy's weights show."""

    def widths(prefix: str) -> list[int]:
        return [len(weight) for name, weight in weights.items() if name.startswith(prefix) and weight.ndim == 2]

    return {
        "actions": len(weights["action_net.weight"]),
        "features": next(iter(widths("features_extractor.linear.0.")), None),
        "trunk": widths("mlp_extractor.shared_net."),
        "actor": widths("mlp_extractor.policy_net."),
        "critic": widths("mlp_extractor.value_net."),
    }


def _read(path: Path) -> tuple[Weights, dict[str, Any]]:
    def member(archive: zipfile.ZipFile, name: str) -> bytes:
        if archive.getinfo(name).file_size > _MOST_BYTES:
            raise InputError(f"{name} in {path} unpacks to over {_MOST_BYTES:,} bytes, which is the limit")
        return archive.read(name)

    try:
        with zipfile.ZipFile(path) as archive:
            data = dict(json.loads(member(archive, "data"))) if "data" in archive.namelist() else {}
            content = member(archive, WEIGHTS_FILE)
    except InputError:
        raise
    except RecursionError as error:
        raise InputError(f"`data` in {path} is nested too deeply to describe a policy") from error
    except (zipfile.BadZipFile, zlib.error, ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}") from error
    try:
        weights = dict(torch.load(io.BytesIO(content), map_location="cpu", weights_only=True))
        if not all(isinstance(weight, Tensor) for weight in weights.values()):
            raise TypeError
    except Exception as error:  # reading other bytes can raise nearly anything, and torch's words advise trusting them
        raise InputError(f"{WEIGHTS_FILE} in {path} is not a plain dict of tensors, so it is not opened") from error
    return weights, data


def _options(path: Path, weights: Weights, data: dict[str, Any], activations: Collection[str]) -> dict[str, Any]:
    if "action_net.weight" not in weights:
        raise InputError(f"{WEIGHTS_FILE} in {path} is not an actor and a critic, as those of PPO and A2C are")
    if (actions := _class_name(data["action_space"][":type:"])) != "Discrete":
        raise InputError(f"{path} has {actions} actions, and only Discrete ones are supported")
    if any(int(data[space].get("start", 0)) for space in ("action_space", "observation_space")):
        raise InputError(f"{path} has a Discrete space whose `start` is not 0, which Stable-Baselines3 ignores")
    module = data["policy_class"]["__module__"]
    if module.startswith("sb3_contrib."):
        raise InputError(f"{path} has a policy from {module}: action masks and recurrent states are not supported")
    if module != "stable_baselines3.common.policies":
        raise InputError(f"{path} has a policy class of its own, from {module}: {_OWN_CLASS}")
    settings = data.get("policy_kwargs") or {}
    extractor = settings.get("features_extractor_class")
    if extractor and not re.search(
        r"'stable_baselines3\.common\.torch_layers\.(NatureCNN|FlattenExtractor)'", extractor
    ):
        raise InputError(f"{path} has a features extractor of its own, {_class_name(extractor)}: {_OWN_CLASS}")
    activation = settings.get("activation_fn", "<class 'torch.nn.Tanh'>")
    if not activation.startswith("<class 'torch.nn.") or _class_name(activation) not in activations:
        raise InputError(f"{path} has an activation that is not known here, {activation}: {_OWN_CLASS}")
    options = sizes(weights) | _observations(path, data["observation_space"], settings.get("normalize_images", True))
    return options | {"shared": settings.get("share_features_extractor", True), "activation": _class_name(activation)}


def _observations(path: Path, space: dict[str, Any], normalises_images: bool) -> dict[str, Any]:
    kind = _class_name(space[":type:"])
    if kind == "Discrete":
        return {"shape": [int(space["n"])], "encoding": "one_hot"}
    if kind not in ("Box", "MultiBinary"):
        raise InputError(f"{path} has {kind} observations, and only Box, MultiBinary and Discrete ones are supported")
    shape = space.get("_shape") or space["shape"]  # as old releases of Gym call it
    bounds = [set(re.findall(r"\d+", space.get(end, ""))) for end in ("low", "high")]
    is_image = len(shape) == 3 and space["dtype"] == "uint8" and bounds == [{"0"}, {"255"}]
    return {"shape": shape, "encoding": "pixels" if is_image and normalises_images else "numbers"}


def _class_name(text: str) -> str:
    """
    >>> _class_name("<class 'torch.nn.modules.activation.ReLU'>")
    'ReLU'
    """
    return text.removesuffix("'>").rpartition(".")[2]
