"""A frozen copy of the network that samples actions. On a GPU, one step of acting is one CUDA graph."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn

from bimpala.devices import compile_exactly
from bimpala.envs import Environment
from bimpala.errors import InputError


@torch.no_grad()
def check_outputs(network: nn.Module, env: Environment, games: int) -> None:
    """Refuse a network that does not fit the environment."""
    frames = torch.zeros(games, *env.shape, dtype=getattr(torch, env.dtype), device=next(network.parameters()).device)
    outputs = copy.deepcopy(network).eval()(frames)
    several = outputs if isinstance(outputs, tuple | list) else [outputs]
    shapes = [list(output.shape) if isinstance(output, Tensor) else type(output).__name__ for output in several]
    if shapes != (expected := [[games, env.actions], [games]]):
        raise InputError(
            f"the network must return logits and values shaped {expected}, but it returns {shapes}; "
            "bimpala.wrap converts a distribution, and values shaped [B, 1]"
        )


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
        self.network = copy.deepcopy(network).eval().requires_grad_(False)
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
        if self._stream is not None:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._run()

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Copy weights in. Later acting waits for the copy, and for all work queued before it."""
        self.network.load_state_dict(weights)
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
