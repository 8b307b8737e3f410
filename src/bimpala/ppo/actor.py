"""A frozen copy of the network that samples actions. On a GPU, one step of acting is one CUDA graph."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from bimpala.envs import Environment
from bimpala.envs.task import task_of
from bimpala.errors import InputError
from bimpala.hardware.devices import compile_exactly
from bimpala.nn.sites import Wrapped
from bimpala.policies.contract import Reader, copy_network, examine

_PLAYED = 32  # steps of random play, among whose frames some should differ


@torch.no_grad()
def check_outputs(network: nn.Module, env: Environment, games: int) -> None:
    """Refuse a network that does not fit the environment."""
    device = next(network.parameters()).device
    frames = torch.zeros(games, *env.shape, dtype=getattr(torch, env.dtype), device=device)
    if not getattr(network, "examined", False):
        _check_foreign(network, torch.from_numpy(env.random_frames(_PLAYED)[:: _PLAYED // 4].copy()).to(device))
    outputs = copy_network(network).eval()(frames)
    several = outputs if isinstance(outputs, tuple | list) else [outputs]
    shapes = [list(output.shape) if isinstance(output, Tensor) else type(output).__name__ for output in several]
    trained = task_of(network)
    if trained and shapes[0] != [games, env.actions] and (four := trained.init_args.get("four_moves")) is not None:
        raise InputError(
            f"this agent was trained with four_moves {str(four).lower()}, but here are {env.actions} actions: "
            "give it the agent's own settings, as `bimpala fit --from RUN` does"
        )
    if isinstance(shapes[0], list) and len(shapes[0]) == 2 and shapes[0][1] != env.actions:
        remedy = f"give the network {env.actions} logits (for one of ours, --model.network.actions {env.actions})"
        if getattr(env, "four_moves", False):
            remedy += ", or the game all its actions with --data.env.four_moves false"
        raise InputError(f"the network returns {shapes[0][1]} logits, but the task has {env.actions} actions: {remedy}")
    if shapes != (expected := [[games, env.actions], [games]]):
        raise InputError(
            f"the network must return logits and values shaped {expected}, but it returns {shapes}; "
            "bimpala.wrap converts a distribution, and values shaped [B, 1]"
        )


def _check_foreign(network: nn.Module, frames: Shaped[Tensor, "game ..."]) -> None:
    """A wrapped network learns here whether it gives probabilities, before any copy of it is compiled."""
    reader = Reader(network)
    reader(examine(network if isinstance(network, Wrapped) else copy_network(network), frames), len(frames))
    if reader.probabilities:
        raise InputError(
            f"{reader.name} returns probabilities, and PPO needs logits: leave out its softmax, or train "
            "bimpala.wrap(network), which converts them"
        )


class _HostReads(TorchDispatchMode):
    """Notes the operations whose results the host waits for, or that copy between it and the device."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
        copies = function is torch.ops.aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device
        if waits or copies or function is torch.ops.aten.lift_fresh.default:
            self.found.append(str(function))
        return function(*args, **kwargs)


@torch.no_grad()
def graph_obstacle(network: nn.Module, frames: Shaped[Tensor, "game ..."]) -> str | None:
    """Why a CUDA graph, which repeats fixed work on the device, cannot stand in for this network."""
    with _HostReads() as reads:
        network(frames)
    return f"it needs the host for {reads.found[0]}" if reads.found else None


class Actor:
    """Acts on its own CUDA stream, so that it can run beside an update. `frames` holds its last input."""

    def __init__(
        self,
        network: nn.Module,
        games: int,
        env: Environment,
        autocast: Callable[[], AbstractContextManager[Any]],
        compiled: bool,
    ) -> None:
        self.network = copy_network(network).eval().requires_grad_(False)
        self._weights = self.network.state_dict()
        self.device = next(network.parameters()).device
        self.frames = torch.zeros(games, *env.shape, dtype=getattr(torch, env.dtype), device=self.device)
        self._noise = torch.zeros(games, env.actions, device=self.device)
        self._autocast = autocast
        self._sample = compile_exactly(_sample) if compiled else _sample
        self._stream = self._graph = None
        if self.device.type == "cuda":
            self._pinned = torch.zeros_like(self.frames, device="cpu").pin_memory()
            self._stream = torch.cuda.Stream(self.device, priority=-1)
            self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with self.on_stream():
            for _ in range(3 if self._stream else 1):  # compile and pick kernels now, on the main thread
                self._run()
            obstacle = self._stream and graph_obstacle(self.network, self.frames)
        if obstacle:
            warnings.warn(f"the network acts without a CUDA graph, and so more slowly: {obstacle}", stacklevel=1)
        elif self._stream is not None:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._run()

    def load(self, network: nn.Module, weights: Mapping[str, Tensor] | None = None) -> None:
        """Copy the network's weights in, or these. Later acting waits for that, and for all work queued before it."""
        weights = weights or network.state_dict()
        for name, own in self._weights.items():  # several times as fast as load_state_dict
            own.copy_(weights[name])
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))

    def on_stream(self) -> AbstractContextManager[Any]:
        """The context in which to call the actor and to read its `frames`."""
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def __call__(
        self, frames: Shaped[np.ndarray, "game ..."], gumbel: Float[Tensor, "game actions"]
    ) -> Float[np.ndarray, "3 game"]:
        """Return the sampled actions, their log-probabilities, and the values."""
        self._noise.copy_(gumbel)
        if self._graph is None:
            self.frames.copy_(torch.from_numpy(frames))
            self._run()
        else:
            np.copyto(self._pinned.numpy(), frames)
            self.frames.copy_(self._pinned, non_blocking=True)
            self._graph.replay()
        return self._output.cpu().numpy()

    def _run(self) -> None:
        with torch.no_grad(), self._autocast():
            self._output = self._sample(self.network, self.frames, self._noise)


def _sample(
    network: nn.Module, frames: Shaped[Tensor, "game ..."], gumbel: Float[Tensor, "game actions"]
) -> Float[Tensor, "3 game"]:
    logits, value = network(frames)
    log_probs = logits.float().log_softmax(dim=1)
    action = (log_probs + gumbel).argmax(dim=1)
    return torch.stack([action.float(), log_probs.gather(1, action[:, None])[:, 0], value.float()])
