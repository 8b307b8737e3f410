"""Directions in a layer's output: a channel, an action, the value, a vector or a file."""

import re
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from bimpala.eigen.layers import as_float64, find_gate, last_gate
from bimpala.envs.actions import find_actions
from bimpala.errors import InputError, check_range, first_line
from bimpala.nn.sites import lacks, part
from bimpala.storage.paths import as_path
from bimpala.storage.torch_files import read_torch

Direction = int | str | Path | Tensor | np.ndarray | Sequence[str] | Sequence[float] | Sequence[Sequence[float]]
MAX_FILE_BYTES = 16 * 2**20
_NAME = re.compile(r"$|(?!(nan|inf|infinity)$)[^\W\d]", re.IGNORECASE)  # how a header begins


def as_direction(
    model: nn.Module, site: str, direction: Direction, *, centred: bool = False
) -> Float[Tensor, "*direction out"]:
    """A direction in a layer's output, or a batch of them, as float64. Vectors keep their length.

    Args:
        direction: An int is a channel. A str is "value" or an action (see `action_weights`), and a list of them is
            a batch. A Path is a text or .npy file with one number for each output. Anything else is a vector,
            or a matrix with a vector in each row.
        centred: For actions, subtract the mean of all the policy head's rows, on which no policy depends.
    """
    site, gate = find_gate(model, site)
    outputs, layer = len(gate.left.weight), site or "the layer"
    if isinstance(direction, str):
        return _head_direction(model, site, direction, centred)
    if isinstance(direction, list | tuple) and direction and all(isinstance(name, str) for name in direction):
        return torch.stack([_head_direction(model, site, name, centred) for name in direction])
    if centred:
        raise InputError("only an action's direction can be centred")
    if isinstance(direction, Integral):
        check_range(f"a channel of {layer}", int(direction), 0, outputs - 1)
        return (torch.arange(outputs) == int(direction)).double()
    source = str(direction) if isinstance(direction, Path) else "the direction"
    numbers = read_direction(direction) if isinstance(direction, Path) else direction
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

    An action is a row's number or its name. In a maze with 15 actions, left is the mean of rows 0-2, right of 6-8,
    and stay of the seven that do nothing. `centred` subtracts the mean of all rows.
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
    if site != last_gate(agent):
        raise InputError(
            f"{name!r} is no direction at {site or 'this layer'}: actions and the value read only fc linearly, "
            "so choose fc, or give a channel or a vector"
        )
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


def read_direction(path: Path) -> Float[np.ndarray, "..."]:
    path = as_path(path)
    if not path.is_file():
        raise InputError(f"the direction file {path} is missing")
    check_range(f"the size of {path} in bytes", path.stat().st_size, 1, MAX_FILE_BYTES)
    try:
        if path.suffix.lower() == ".npy":  # mapped, so that nothing is allocated on the header's word
            numbers = np.lib.format.open_memmap(path, mode="r").astype(float, casting="same_kind").squeeze()
        else:
            numbers = _tensor(path) if path.suffix.lower() in (".pt", ".pth") else _parse(path.read_text("utf-8-sig"))
        check_length("it", numbers)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is neither UTF-8 text nor a .npy or .pt file") from error
    except (ValueError, TypeError) as error:
        raise InputError(f"cannot read a direction from {path}: {first_line(error)}") from error
    return numbers


def _tensor(path: Path) -> Float[np.ndarray, "..."]:
    saved = read_torch(path)
    found = list(saved.values()) if isinstance(saved, dict) else [saved]
    if len(found) != 1 or not isinstance(found[0], Tensor) or found[0].is_complex():
        raise ValueError("it must hold one tensor of real numbers")
    check_range("its number of values", found[0].numel(), 1, MAX_FILE_BYTES)
    return as_float64(found[0].to_dense()).squeeze().numpy()


def _parse(text: str) -> Float[np.ndarray, " out"]:
    """One row or one column of numbers, with or without a header and row numbers; or a list in brackets."""
    text = re.sub("(?m)^# .*", "", text).replace("−", "-").strip()
    lines = [text.strip("[]")] if text.startswith("[") else text.splitlines()
    separator = next((mark for mark in ";," if mark in text), None)  # only one, or 1,5 2,5 would be four numbers
    rows = [cells.split(separator) for line in lines if (cells := line.replace('"', "").strip().rstrip(";,"))]

    def counts(cells: list[str]) -> bool:
        return len(cells) > 1 and [cell.strip() for cell in cells] == [str(i) for i in range(len(cells))]

    if len(rows) > 1 and (_NAME.match(rows[0][0].strip()) or (len(rows) == 2 and counts(rows[0]))):
        header, *rows = rows
        unnamed = len(header) == len(rows[0]) > 1 and not header[0].strip()  # as pandas writes row numbers
        if unnamed or (all(len(row) == 2 for row in rows) and counts([row[0] for row in rows])):
            rows = [row[1:] for row in rows]
    if len(rows) > 1 and (wide := next((row for row in rows if len(row) > 1), None)):
        raise ValueError(f"give one row or one column of numbers, with decimal points; one line has {wide[:3]}")
    return np.array([float(cell) for row in rows for cell in row])
