"""Named sites, where a network's activations can be read and changed; and `wrap`, which gives them to any network."""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bimpala.errors import InputError, choice
from bimpala.nn.gates import Gate
from bimpala.nn.origin import Origin
from bimpala.policies.contract import Reader, copy_network, evaluating, examine
from bimpala.policies.tracing import Trace, numbered, trace

Hook = Callable[[Tensor], Tensor | None]
_PLAIN_LAYERS = (nn.Linear, nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d, nn.Sequential, nn.Flatten, nn.Identity)
_hooked: list[nn.Module] = []


class Network(nn.Module):
    """A network with `sites`: the names of its layers, in the order in which they run. A second call is `name#2`."""

    origin = Origin()
    _example: Tensor | None = None  # the frames on which it is traced, if the usual ones do not suit it
    _declared_sites: tuple[str, ...] = ()
    _built_layers: tuple[str, ...] = ()  # its layers as it declared its sites
    _traced: tuple[tuple[str, ...], Trace] | None = None  # its layers as it was traced, and what that found

    @property
    def sites(self) -> tuple[str, ...]:
        if self._is_as_built():
            return self._declared_sites
        plumbing = set(self._built_layers) - set(self._declared_sites)
        return tuple(site for site in self._find_sites().sites if site.partition("#")[0] not in plumbing)

    def declare_sites(self, sites: tuple[str, ...]) -> None:
        """For the end of a constructor. If a subclass adds layers or has its own `forward`, it is traced instead."""
        self._declared_sites = sites
        self._built_layers = _layer_names(self)

    def usual_frames(self) -> Tensor:
        """Two different observations of the kind that it takes."""
        return noise((64, 64, 3))

    @property
    def examined(self) -> bool:
        """Whether its outputs are known to depend on nothing but each frame, as those of our own classes do."""
        return all(_is_ours(layer) for layer in self.modules())

    @contextmanager
    def hooks(self, hooks: Mapping[str, Hook]) -> Iterator[Any]:
        """Pass each named site's output through a function, which returns a new output or None to keep it.

        Meanwhile the network is in eval mode.

        Args:
            hooks: A function for each site that is named.
        """
        hooked = _Hooked(self, hooks)
        with ExitStack() as stack:
            stack.enter_context(evaluating(self))
            stack.callback(hooked.hooks.clear)  # a copy made meanwhile, such as an edit, keeps what is registered here
            _hooked.append(self)
            stack.callback(_hooked.remove, self)
            stack.enter_context(self.register_forward_pre_hook(lambda *_: hooked.begin()))
            stack.enter_context(self.register_forward_hook(lambda *_: hooked.end(), always_call=True))
            for name in dict.fromkeys(site.partition("#")[0] for site in hooked.hooks):
                stack.enter_context(self.get_submodule(name).register_forward_hook(hooked.hook_for(name)))
            yield self

    def run_with_cache(self, frames: Any, sites: Iterable[str] | None = None) -> tuple[Any, dict[str, Tensor]]:
        """Run the network, and also return a detached copy of each site's output, after any active hooks.

        Args:
            frames: A batch of observations.
            sites: Those to keep. By default all.
        """
        if self._example is None and self._traced is None and not self._is_as_built():
            self._example = as_tensor(frames[:2]).clone()
        cache: dict[str, Tensor] = {}

        def keep(site: str) -> Callable[[Tensor], None]:
            return lambda output: cache.update({site: output.detach().clone()})

        if sites is None:
            sites = self.sites
        elif isinstance(sites, str):
            sites = [sites]
        with self.hooks({site: keep(site) for site in sites}):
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

    def _is_as_built(self) -> bool:
        return _is_ours(self) and _layer_names(self) == self._built_layers

    def _find_sites(self) -> Trace:
        layers = _layer_names(self)
        if self._traced is None or self._traced[0] != layers:
            frames = self.usual_frames() if self._example is None else self._example
            self._traced = layers, self._find_sites_in(copy_network(self).eval(), frames)
        return self._traced[1]

    def _find_sites_in(self, twin: Any, frames: Tensor) -> Trace:
        return trace(twin, frames.to(next(twin.parameters(), frames).device), Gate)


class _Hooked:
    """The hooks of one `with` block, and how often each layer has run in this forward pass."""

    def __init__(self, network: Network, hooks: Mapping[str, Hook]) -> None:
        self.network = network
        self.sites = network.sites
        self.hooks = {choice("site", site, self.sites): hook for site, hook in hooks.items()}
        self.calls: Counter[str] | None = None  # None outside a forward pass

    def begin(self) -> None:
        self.calls = Counter()

    def end(self) -> None:
        self.calls = None

    def hook_for(self, name: str) -> Callable[[nn.Module, Any, Tensor], Tensor]:
        def call(layer: nn.Module, _: Any, output: Tensor) -> Tensor:
            hook = self.hooks.get(self._site(name)) if self.hooks else None
            return output if hook is None else self.network._through(hook, layer, output)

        return call

    def _site(self, name: str) -> str:
        if f"{name}#2" not in self.sites:
            return name
        if self.calls is None:
            raise InputError(
                f"`{name}` runs several times, and its sites are counted within `forward`: "
                "while it is hooked, call the network itself, and not another of its methods"
            )
        self.calls[name] += 1
        return numbered(name, self.calls[name])


class Wrapped(Network):
    """What `wrap` puts in front of a network's own class."""

    _prepare: Callable[[Tensor], Tensor] | None = None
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
        return self._traced is not None and (self._example is None or bool((self._example != self._example[0]).any()))

    def _through(self, hook: Hook, layer: nn.Module, output: Tensor) -> Tensor:
        # Copies, since a later layer may work in place, on what the hook keeps or gives.
        result = super()._through(hook, layer, output.clone())
        if getattr(layer, "inplace", False):  # its caller may read the input again, and ignore the output
            return output if result.equal(output) else output.copy_(result)
        return result.clone()

    def _is_as_built(self) -> bool:
        return False

    def _find_sites_in(self, twin: Any, frames: Tensor) -> Trace:
        examine(twin, frames)
        self._reader.probabilities = twin._reader.probabilities
        return trace(twin, frames, Gate)


def wrap(
    module: nn.Module,
    *,
    game: str | None = None,
    mode: str | None = None,
    prepare: Callable[[Tensor], Tensor] | None = None,
    example: Any = None,
) -> Any:
    """Any network with `sites`, `hooks` and `run_with_cache`. It shares the module's layers, under the same names.

    To play, the module returns a policy and a value: logits, probabilities or a `Categorical`, and a tensor [B] or
    [B, 1]. The wrapped one gives logits and values [B].

    >>> wrap(nn.Sequential(nn.Linear(3, 2), nn.ReLU()), example=torch.ones(1, 3)).sites
    ('0', '1')

    Args:
        module: The network.
        game: The ProcGen game that it plays.
        mode: That game's mode, easy or hard.
        prepare: Turns a batch of observations, such as uint8 frames [B, 64, 64, 3], into the module's input.
        example: A batch of observations, if they are not ProcGen's frames.
    """
    module = getattr(module, "_orig_mod", module)  # what torch.compile wrapped
    if isinstance(module, Network) and all(each is None for each in (game, mode, prepare, example)):
        return module
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
        raise InputError("the layers of a TorchScript module cannot be hooked: use the network as it was before jit")
    kind: Any = type(module)
    keeps_class = isinstance(module, Wrapped) or (isinstance(module, Network) and prepare is None)
    wrapped: Any = object.__new__(kind if keeps_class else _subclass(kind))
    given = {name: copy.copy(x) if isinstance(x, dict | set) else x for name, x in vars(module).items()}
    vars(wrapped).update({"_reader": Reader(module)} | given)
    if prepare is not None or (example is not None and not wrapped.examined):
        wrapped._traced = None
    if prepare is not None:
        vars(wrapped)["_prepare"] = prepare  # not as a layer, even if it is a module
    if example is not None:
        wrapped._example = as_tensor(example)
    if game is not None or mode is not None:
        wrapped.origin = wrapped.origin.in_game(game, mode)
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
        network._find_sites()
    elif not network.examined:  # a subclass of one of ours, whose outputs nothing converts
        frames = network.usual_frames() if frames is None else as_tensor(frames)
        reader = Reader(network)
        outputs = examine(network, frames.to(next(network.parameters()).device))
        if reader.fits(outputs, len(frames)) and reader(outputs, len(frames))[0] is not outputs[0]:
            raise InputError(f"{reader.name} must return logits, and not probabilities or a distribution")
    return network


def part(model: nn.Module, name: str) -> str:
    """The layer that is a model's `logits` or `value` head, or the gate `fc` that both read. Other names stay."""
    if isinstance(model, Network) and name in ("logits", "value", "fc") and not model._is_as_built():
        return model._find_sites().parts.get(name, name)
    return name


def lacks(model: nn.Module, name: str) -> bool:
    """Whether no layer plays that part, whatever its layers are called."""
    if isinstance(model, Network) and not model._is_as_built():
        return name not in model._find_sites().parts
    return not hasattr(model, name)


def is_hooked(model: nn.Module) -> bool:
    """Whether this is inside a `with model.hooks(...)` block."""
    return model in _hooked


def as_tensor(frames: Any) -> Tensor:
    return frames if isinstance(frames, Tensor) else torch.from_numpy(np.array(frames))


def noise(shape: Sequence[int]) -> Tensor:
    """Two observations of random bytes, the same at every call."""
    return torch.from_numpy(np.random.default_rng(0).integers(256, size=(2, *shape), dtype=np.uint8))


def _layer_names(network: nn.Module) -> tuple[str, ...]:
    return tuple(name for name, _ in network.named_modules() if ".edit" not in name)


def _is_ours(layer: nn.Module) -> bool:
    return type(layer) in _PLAIN_LAYERS or type(layer).forward.__module__.startswith("bimpala.nn.")


@functools.cache
def _subclass(kind: type) -> type:
    return type(kind.__name__, (Wrapped, kind), {})
