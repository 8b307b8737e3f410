"""Named sites, where a network's activations can be read and changed; and `wrap`, which gives them to any network."""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bimpala.envs import GAMES
from bimpala.envs.task import PROCGEN, Task
from bimpala.errors import InputError, choice
from bimpala.nn.gates import Gate
from bimpala.nn.origin import Origin
from bimpala.policies.contract import Reader, copy_network, evaluating, examine

Hook = Callable[[Tensor], Tensor | None]
_PLAIN_LAYERS = (nn.Linear, nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d, nn.Sequential, nn.Flatten, nn.Identity)
_hooked: list[nn.Module] = []


class Network(nn.Module):
    """A network with `sites`: the names of its layers, in the order in which they run. A second call is `name#2`."""

    origin = Origin()

    @property
    def sites(self) -> tuple[str, ...]:
        raise NotImplementedError

    @property
    def examined(self) -> bool:
        """Whether its outputs are known to depend on nothing but each frame, as those of our own classes do."""
        return all(_is_ours(layer) for layer in self.modules())

    @contextmanager
    def hooks(self, hooks: Mapping[str, Hook]) -> Iterator[Any]:
        """Pass each named site's output through a function, which returns a new output or None to keep it.

        Meanwhile the network is in eval mode.
        """
        sites, calls = self.sites, Counter[str]()
        live = [(choice("site", site, sites), hook) for site, hook in hooks.items()]

        def call(name: str, layer: nn.Module, _: Any, output: Tensor) -> Tensor:
            calls[name] += 1
            site = _numbered(name, calls[name]) if f"{name}#2" in sites else name
            for hook in (hook for own, hook in live if own == site):
                output = self._through(hook, layer, output)
            return output

        with ExitStack() as stack:
            stack.enter_context(evaluating(self))
            stack.callback(live.clear)  # a copy made meanwhile, such as an edit, keeps what is registered here
            _hooked.append(self)
            stack.callback(_hooked.remove, self)
            stack.enter_context(self.register_forward_pre_hook(lambda *_: calls.clear()))
            for name in dict.fromkeys(site.partition("#")[0] for site, _ in live):
                stack.enter_context(self.get_submodule(name).register_forward_hook(lambda *x, n=name: call(n, *x)))
            yield self

    def run_with_cache(self, frames: Any, sites: Iterable[str] | None = None) -> tuple[Any, dict[str, Tensor]]:
        """Run the network, and also return a detached copy of each site's output, after any active hooks."""
        cache: dict[str, Tensor] = {}

        def keep(site: str) -> Callable[[Tensor], None]:
            return lambda output: cache.update({site: output.detach().clone()})

        names = self.sites if sites is None else [sites] if isinstance(sites, str) else sites
        with self.hooks({site: keep(site) for site in names}):
            return self(frames), cache

    def untrained(self) -> Any:
        """A network of the same shape, with new weights. One that no layer can draw again is shuffled."""
        fresh = copy_network(self)
        with torch.no_grad():
            for weight in fresh.parameters():
                weight.copy_(weight.flatten()[torch.randperm(weight.numel())].view_as(weight))
        for layer in fresh.modules():
            getattr(layer, "reset_parameters", lambda: None)()
        return fresh

    def _through(self, hook: Hook, layer: nn.Module, output: Tensor) -> Tensor:
        return output if (result := hook(output)) is None else result


class Wrapped(Network):
    """What `wrap` puts in front of a network's own class."""

    _prepare: Callable[[Tensor], Tensor] | None
    _example: Tensor | None
    _reader: Reader
    _plays = False  # whether even a lone output is a policy

    def forward(self, frames: Any) -> Any:
        weight = next(self.parameters(), torch.zeros(()))
        frames = as_tensor(frames).to(weight.device)
        outputs = super().forward(frames if self._prepare is None else self._prepare(frames))
        is_pair = isinstance(outputs, tuple | list) and len(outputs) == 2
        if (self._plays or is_pair) and self._reader.fits(outputs, len(frames)):
            return self._reader(outputs, len(frames))
        return outputs

    @property
    def examined(self) -> bool:
        return "_traced" in vars(self) and (self._example is None or bool((self._example != self._example[0]).any()))

    @property
    def sites(self) -> tuple[str, ...]:
        return self._traced[0]

    def run_with_cache(self, frames: Any, sites: Iterable[str] | None = None) -> tuple[Any, dict[str, Tensor]]:
        self._example = as_tensor(frames[:2]).clone() if self._example is None else self._example
        return super().run_with_cache(frames, sites)

    def _through(self, hook: Hook, layer: nn.Module, output: Tensor) -> Tensor:
        # Copies, since a later layer may work in place, on what the hook keeps or gives.
        result = super()._through(hook, layer, output.clone())
        if getattr(layer, "inplace", False):  # its caller may read the input again, and ignore the output
            return output if result.equal(output) else output.copy_(result)
        return result.clone()

    @functools.cached_property
    def _traced(self) -> tuple[tuple[str, ...], dict[str, str]]:
        """From an examined copy: the sites, and which of them play the parts of `logits`, `value` and `fc`."""
        frames = _noise() if self._example is None else self._example
        twin = copy_network(self).eval()
        examine(twin, frames)
        self._reader.probabilities = twin._reader.probabilities
        calls = Counter[str]()
        inside = {part for gate in twin.modules() if isinstance(gate, Gate) for part in [*gate.modules()][1:]}
        seen: dict[str, tuple[nn.Module, Any, Tensor]] = {}

        def keep(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
            calls[name] += 1
            if isinstance(output, Tensor) and output.shape[:1] == frames.shape[:1]:
                seen[_numbered(name, calls[name])] = layer, inputs, output.clone()

        for name, layer in twin.named_modules():
            if name and layer not in inside:
                layer.register_forward_hook(functools.partial(keep, name))
        with torch.no_grad():
            outputs = twin(frames)
        plays = Reader(twin).fits(outputs, len(frames))
        once = {name: each for name, each in seen.items() if calls[name] == 1}
        return tuple(seen), _parts(once, *Reader(twin)(outputs, len(frames))) if plays else {}


def wrap(
    module: nn.Module,
    *,
    game: str | None = None,
    prepare: Callable[[Tensor], Tensor] | None = None,
    example: Any = None,
) -> Any:
    """Any network with `sites`, `hooks` and `run_with_cache`. It shares the module's layers, under the same names.

    To play, the module returns a policy and a value: logits, probabilities or a `Categorical`, and a tensor [B] or
    [B, 1]. The wrapped one gives logits and values [B].

    >>> wrap(nn.Sequential(nn.Linear(3, 2), nn.ReLU()), example=torch.ones(1, 3)).sites
    ('0', '1')

    Args:
        game: The ProcGen game that it plays.
        prepare: Turns a batch of observations, such as uint8 frames [B, 64, 64, 3], into the module's input.
        example: A batch of observations, if they are not ProcGen's frames.
    """
    module = getattr(module, "_orig_mod", module)  # what torch.compile wrapped
    if isinstance(module, Network) and (game, prepare) == (None, None) and example is None:
        return module
    kind: Any = type(module)
    own = isinstance(module, Network) and prepare is None
    wrapped: Any = object.__new__(kind if own or isinstance(module, Wrapped) else _subclass(kind))
    given = {name: copy.copy(x) if isinstance(x, dict | set) else x for name, x in vars(module).items()}
    vars(wrapped).update({"_prepare": None, "_example": None, "_reader": Reader(module)} | given)
    if prepare is not None or (example is not None and not wrapped.examined):
        vars(wrapped).pop("_traced", None)
    if prepare is not None:
        vars(wrapped)["_prepare"] = prepare
    if example is not None:
        wrapped._example = as_tensor(example)
    if game is not None:
        task = wrapped.origin.task or Task(PROCGEN)
        wrapped.origin = replace(wrapped.origin, task=task.in_game(choice("game", game, GAMES)))
    return wrapped


def admit(module: nn.Module, frames: Any = None) -> Any:
    """The door for every analysis: the module with sites, examined on these frames, and giving logits and values.

    One that is no policy, such as a stack of layers to be probed, keeps its outputs. Its value may be None.
    """
    if frames is not None and len(frames) == 1:  # a batch of one may lose its axis to a `squeeze`
        frames = as_tensor(frames)[[0, 0]]
    network = wrap(module, example=frames)
    if isinstance(network, Wrapped):
        network._plays = True
        _ = network.sites
    elif not network.examined:  # a subclass of one of ours, whose outputs nothing converts
        frames = _noise() if frames is None else as_tensor(frames)
        reader = Reader(network)
        outputs = examine(network, frames.to(next(network.parameters()).device))
        if reader.fits(outputs, len(frames)) and reader(outputs, len(frames))[0] is not outputs[0]:
            raise InputError(f"{reader.name} must return logits, and not probabilities or a distribution")
    return network


def part(model: nn.Module, name: str) -> str:
    """The layer that is a model's `logits` or `value` head, or the gate `fc` that both read. Other names stay."""
    if isinstance(model, Wrapped) and name in ("logits", "value", "fc"):
        return model._traced[1].get(name, name)
    return name


def lacks(model: nn.Module, name: str) -> bool:
    """Whether no layer plays that part, whatever its layers are called."""
    return name not in model._traced[1] if isinstance(model, Wrapped) else not hasattr(model, name)


def is_hooked(model: nn.Module) -> bool:
    """Whether this is inside a `with model.hooks(...)` block."""
    return model in _hooked


def as_tensor(frames: Any) -> Tensor:
    return frames if isinstance(frames, Tensor) else torch.from_numpy(np.array(frames))


def _noise() -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).integers(256, size=(2, 64, 64, 3), dtype=np.uint8))


def _is_ours(layer: nn.Module) -> bool:
    return type(layer) in _PLAIN_LAYERS or type(layer).forward.__module__.startswith("bimpala.nn.")


def _numbered(name: str, call: int) -> str:
    return name if call == 1 else f"{name}#{call}"


@functools.cache
def _subclass(kind: type) -> type:
    return type(kind.__name__, (Wrapped, kind), {})


def _parts(seen: Mapping[str, tuple[nn.Module, Any, Tensor]], logits: Tensor, value: Tensor | None) -> dict[str, str]:
    found = {}
    for name, (_, _, output) in ((name, each) for name, each in seen.items() if isinstance(each[0], nn.Linear)):
        if output.shape == logits.shape and output.log_softmax(1).allclose(
            logits.to(output).log_softmax(1), 1e-6, 1e-6
        ):
            found["logits"] = name
        if value is not None and output.shape == (len(value), 1) and output[:, 0].equal(value):
            found["value"] = name
    read = [seen[name][1][0] for name in found.values()]
    for name, (layer, _, output) in seen.items():
        if isinstance(layer, Gate) and len(read) == 1 + (value is not None) and all(output.equal(x) for x in read):
            found["fc"] = name
    return found
