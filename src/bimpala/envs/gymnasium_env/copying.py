"""Copying a user's `gymnasium.Env`, so that each game has its own and the user's is left alone."""

import copy
import pickle
from collections import deque
from collections.abc import Iterator, Mapping
from types import CellType, FunctionType
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import Env, Space, Wrapper

from bimpala.errors import InputError, first_line

_COPIES_ITSELF = ("__getstate__", "__setstate__", "__deepcopy__", "__reduce__", "__reduce_ex__")
_PLAYED = 200  # random steps that show which attributes belong to an episode


def layers(env: Any) -> list[Any]:
    """Its wrappers from the outside in, and then the environment itself."""
    return [env, *layers(env.env)] if isinstance(env, Wrapper) else [env]


def random_episode(env: Any, seed: int, most_steps: int) -> Iterator[tuple[Any, ...]]:
    """What `reset` returns, and then each `step`. The last item of either is the `info`."""
    random = np.random.default_rng(seed)
    yield env.reset(seed=seed)
    for _ in range(most_steps):
        outcome = env.step(int(env.action_space.start + random.integers(env.action_space.n)))
        yield outcome
        if outcome[2] or outcome[3]:
            break


def copy_env(env: Any) -> Any:
    try:
        twin = copy.deepcopy(env)
    except (TypeError, ValueError, RuntimeError, pickle.PicklingError) as error:
        raise InputError(
            f"each game needs its own copy of {type(env.unwrapped).__name__}, which cannot be copied "
            f"({first_line(error)}): register it with Gymnasium, and give its id"
        ) from error
    twin.unwrapped.spec = env.unwrapped.spec  # which EzPickle drops
    twins = {id(own): copied for own, copied in zip(layers(env), layers(twin), strict=False)}
    for layer in twins.values():
        functions = {name: x for name, x in vars(layer).items() if isinstance(x, FunctionType)}
        vars(layer).update({name: _rebound(function, twins) for name, function in functions.items()})
    return twin


def faithful_copy(env: Any) -> Any:
    """A copy, unless it would lack a setting. EzPickle, for one, copies by calling the constructor again."""
    twin = copy_env(env)
    if not any(map(_copies_itself, layers(env))):
        return twin
    for own, copied, played in zip(layers(env), layers(twin), layers(_played(copy_env(env))), strict=True):
        if not _copies_itself(own):
            continue
        # What play changes is the state of an episode, which the next `reset` replaces.
        lost = [name for name in vars(own) if not _same(own, copied, name) and _same(copied, played, name)]
        if lost:
            raise InputError(
                f"each game needs its own copy of {type(own).__name__}, but a copy loses its `{lost[0]}`: set that "
                "in its constructor, or register a function that makes it with Gymnasium, and give that id"
            )
    return twin


def _copies_itself(layer: Any) -> bool:
    return any(name in vars(kind) for kind in type(layer).__mro__[:-1] for name in _COPIES_ITSELF)


def _played(env: Any) -> Any:
    deque(random_episode(env, 0, _PLAYED), maxlen=0)
    return env


def _same(first: Any, second: Any, name: str) -> bool:
    """Whether an attribute is equal in both. What cannot be pickled, such as a simulator, cannot be told apart."""

    def content(value: Any) -> Any:
        if isinstance(value, Env):
            return type(value)
        try:
            return value if isinstance(value, Space) else cloudpickle.dumps(value)
        except (TypeError, ValueError, RuntimeError, pickle.PicklingError):
            return type(value)

    return bool(content(getattr(first, name, ...)) == content(getattr(second, name, ...)))


def _rebound(function: FunctionType, twins: Mapping[int, Any]) -> FunctionType:
    """A deep copy shares functions, so a wrapper's `lambda _: env.render()` would go on looking at the original."""

    def cell(own: CellType) -> CellType:
        is_layer = own != CellType() and id(own.cell_contents) in twins
        return CellType(twins[id(own.cell_contents)]) if is_layer else own

    names = function.__globals__
    if moved := {name: twins[id(names[name])] for name in function.__code__.co_names if id(names.get(name)) in twins}:
        names = names | moved
    defaults = tuple(twins.get(id(each), each) for each in function.__defaults__ or ())
    cells = tuple(map(cell, function.__closure__ or ()))
    rebound = FunctionType(function.__code__, names, function.__name__, defaults, cells)
    rebound.__kwdefaults__ = function.__kwdefaults__
    return rebound
