"""Directions in a layer's output: a channel, an action, the value, a vector or a file."""

import csv
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from bimpala.eigen.layers import as_float64, find_gate, last_gate
from bimpala.envs.actions import find_actions
from bimpala.errors import InputError, check_range, first_line, integer
from bimpala.nn.sites import lacks, part
from bimpala.storage.paths import PathLike, as_path
from bimpala.storage.torch_files import read_torch

Direction = int | str | Path | Tensor | np.ndarray | Sequence[str] | Sequence[float] | Sequence[Sequence[float]]
MAX_FILE_BYTES = 16 * 2**20
_ADVICE = "give one row or one column of numbers, with decimal points, under at most one line, without row labels"


def as_direction(
    model: nn.Module,
    site: str,
    direction: Direction | None = None,
    *,
    action: str | int | None = None,
    channel: int | None = None,
    centred: bool = False,
) -> Float[Tensor, "*direction out"]:
    """A direction in a layer's output, or a batch of them, as float64. Vectors keep their length.

    Give one of `direction`, `action` and `channel`.

    Args:
        model: An agent, or any module that holds a `GatedConv2d` or `GatedLinear`.
        site: The layer's name in the model, or "" if the model is the layer.
        direction: An action's name, "value", or a list of such names; a Path to a file (see `read_direction`); a
            vector; or a matrix with a vector in each row. A bare number is refused where it could be either an
            action or a channel, which is at `fc`.
        action: An action's name or number, or "value".
        channel: The number of one of the layer's outputs.
        centred: For actions, subtract the mean of all the policy head's rows, on which no policy depends.
    """
    if sum(given is not None for given in (direction, action, channel)) != 1:
        raise InputError("give one of `direction`, `action` and `channel`")
    site, gate = find_gate(model, site)
    outputs = len(gate.left.weight)
    layer = site or "the layer"
    if isinstance(direction, list | tuple) and direction and all(isinstance(name, str) for name in direction):
        return torch.stack([as_direction(model, site, name, centred=centred) for name in direction])
    if isinstance(direction, Integral | str):
        action, channel = _action_or_channel(model, site, str(direction).strip(), centred)
    if action is not None:
        return _head_direction(model, site, str(action), centred)
    if centred:
        raise InputError("only an action's direction can be centred")
    if channel is not None:
        return (torch.arange(outputs) == integer(f"a channel of {layer}", channel, 0, outputs - 1)).double()
    return _vectors(direction, layer, outputs)


def _action_or_channel(model: nn.Module, site: str, word: str, centred: bool) -> tuple[str | None, int | None]:
    if centred or not word.removeprefix("-").isdecimal():  # only an action can be centred
        return word, None
    if site == last_gate(model) and not lacks(model, "logits"):
        raise InputError(
            f"at {site}, {word} could be an action or a channel: give `action={word}` or `channel={word}`, "
            "to `decompose` or to `as_direction`, whose vector any function takes"
        )
    return None, int(word)


def _vectors(given: object, layer: str, outputs: int) -> Float[Tensor, "*direction out"]:
    source = str(given) if isinstance(given, Path) else "the direction"
    numbers = read_direction(given) if isinstance(given, Path) else given
    try:
        vector = as_float64(numbers) if isinstance(numbers, Tensor) else torch.tensor(np.array(numbers, float))
    except (TypeError, ValueError) as error:
        raise InputError(f"{source} is not an array of numbers: {first_line(error)}") from error
    if vector.ndim not in (1, 2) or vector.shape[-1] != outputs or not len(vector):
        raise InputError(f"{source} has shape {list(vector.shape)}, but {layer} needs {outputs} numbers a direction")
    if not vector.isfinite().all():
        raise InputError(f"{source} has numbers that are not finite")
    return vector


def action_weights(agent: nn.Module, action: str | int, *, centred: bool = False) -> Float[Tensor, " actions"]:
    """The weights w on the policy head's rows for which `w @ logits` is what `action` stands for, as float64.

    Args:
        agent: A network with a linear policy head.
        action: A row's number, or its name. In a maze with 15 actions, left is the mean of rows 0-2, right of 6-8,
            and stay of the seven that do nothing.
        centred: Subtract the mean of all rows.
    """
    count = len(_head(agent, "logits"))
    rows = find_actions(action, count, getattr(agent, "origin", None))
    weights = torch.zeros(count, dtype=torch.float64)
    weights[rows] = 1 / len(rows)
    return weights - 1 / count if centred else weights


def _head(agent: nn.Module, name: str) -> Float[Tensor, "row hidden"]:
    head = None if lacks(agent, name) else agent.get_submodule(part(agent, name))
    if not isinstance(head, nn.Linear):
        raise InputError(f"this {type(agent).__name__} has no linear head for `{name}`: give a vector instead")
    return as_float64(head.weight)


def _head_direction(agent: nn.Module, site: str, name: str, centred: bool) -> Float[Tensor, " hidden"]:
    if site != (last := last_gate(agent)):
        why = f"actions and the value read only {last} linearly" if last else "no linear head reads a gate directly"
        raise InputError(f"{name!r} is no direction at {site or 'this layer'}, since {why}: give a channel or a vector")
    if name.strip().lower() == "value":
        if centred:
            raise InputError("only an action's direction can be centred, not the value's")
        return _head(agent, "value")[0]
    return action_weights(agent, name, centred=centred) @ _head(agent, "logits")


def check_length(what: str, direction: Tensor | np.ndarray) -> None:
    """Refuse numbers that would overflow, or vanish, in a layer's float32."""
    if not np.isfinite(largest := float(np.abs(np.asarray(direction)).max())):
        raise InputError(f"{what} has numbers that are not finite")
    if largest and not 1e-15 <= largest <= 1e15:
        raise InputError(f"{what} has a largest number of {largest:g}: scale it to between 1e-15 and 1e15")


def read_direction(path: PathLike) -> Float[np.ndarray, "..."]:
    """The numbers in a `.npy` file, in a `.pt` file of one tensor, or in one row or one column of text.

    Semicolons, tabs, commas or spaces separate the numbers. A first line that begins with a letter is a header. So is
    one whose first cell is empty, and then the first column holds labels.
    """
    path = as_path(path)
    if not path.is_file():
        raise InputError(f"the direction file {path} is missing")
    check_range(f"the size of {path} in bytes", path.stat().st_size, 1, MAX_FILE_BYTES)
    read = {".npy": _read_array, ".pt": _read_tensor, ".pth": _read_tensor}.get(path.suffix.lower(), _read_text)
    try:
        numbers = read(path)
        check_length("it", numbers)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is neither UTF-8 text nor a .npy or .pt file") from error
    except (ValueError, TypeError, EOFError, csv.Error) as error:
        raise InputError(f"cannot read a direction from {path}: {first_line(error)}") from error
    return numbers


def _read_array(path: Path) -> Float[np.ndarray, "..."]:
    # Mapped, so that nothing is allocated on the header's word. A pickle is never opened.
    return np.lib.format.open_memmap(path, mode="r").astype(float, casting="same_kind").squeeze()


def _read_tensor(path: Path) -> Float[np.ndarray, "..."]:
    saved = read_torch(path)
    found = list(saved.values()) if isinstance(saved, dict) else [saved]
    if len(found) != 1 or not isinstance(found[0], Tensor) or found[0].is_complex():
        raise ValueError("it must hold one tensor of real numbers")
    check_range("its number of values", found[0].numel(), 1, MAX_FILE_BYTES)
    return as_float64(found[0].to_dense()).squeeze().numpy()


def _read_text(path: Path) -> Float[np.ndarray, " out"]:
    text = path.read_text("utf-8-sig").rstrip().strip("[]")
    lines = [line for line in text.splitlines() if line.strip(" \t,;") and not line.startswith("#")]
    separator = next((mark for mark in ";\t," if mark in "".join(lines)), " ")
    rows = list(csv.reader((line.strip(" ") for line in lines), delimiter=separator, skipinitialspace=True))
    if rows and not rows[0][0]:  # as pandas and R write a header above labelled rows
        rows = [row[1:] for row in rows[1:]]
    elif len(rows) > 1 and rows[0][0][0].isalpha():
        rows = rows[1:]
    if not rows:
        raise ValueError("it holds no numbers")
    cells = [[_number(word) for word in row] for row in rows]
    if len(cells) > 1 and max(map(len, cells)) > 1:
        raise ValueError(f"it has {len(cells)} rows of up to {max(map(len, cells))} numbers: {_ADVICE}")
    return np.concatenate(cells)


def _number(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        raise ValueError(f"{word[:20]!r} is no number: {_ADVICE}") from None
