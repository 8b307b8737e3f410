"""The activations of many frames, a few sites at a time so that memory stays bounded."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from bimpala.display.progress import progress
from bimpala.errors import InputError
from bimpala.nn.sites import Network

MAX_SITE_BYTES = 2**34
_PASS_BYTES = 2**31  # the default stem's 4,000 examples just fit
_BATCH = 32


def passes(agent: Network, frames: Shaped[Tensor, "example ..."], sites: Sequence[str]) -> list[list[str]]:
    """Sites in groups that can each be collected in one pass over the frames."""
    groups: list[list[str]] = []
    room = 0
    for site, shape in _shapes(agent, frames, sites).items():
        size = 4 * len(frames) * shape.numel()
        if size > room:
            groups.append([])
            room = _PASS_BYTES
        groups[-1].append(site)
        room -= size
    return groups


def collect(
    agent: Network, frames: Shaped[Tensor, "example ..."], sites: Sequence[str]
) -> dict[str, Float[Tensor, "example ..."]]:
    """Each site's output for every frame, as float32 on the CPU."""
    shapes = _shapes(agent, frames, sites)
    sizes = [len(frames) * shape.numel() for shape in shapes.values()]
    parts = torch.empty(sum(sizes)).split(sizes)  # one block, which the system takes back whole
    found = {site: part.view(-1, *shape) for (site, shape), part in zip(shapes.items(), parts, strict=True)}

    def keep(site: str, start: int, output: Tensor) -> None:
        found[site][start : start + _BATCH] = output
        if not output.sum().isfinite():
            raise InputError(f"the agent's activations at {site} are not finite")

    for start in progress(range(0, len(frames), _BATCH), "reading activations", unit="batch"):
        hooks: dict[str, Callable[[Tensor], None]] = {site: partial(keep, site, start) for site in shapes}
        with torch.no_grad(), agent.hooks(hooks):
            agent(frames[start : start + _BATCH])
    return found


def _shapes(agent: Network, frames: Tensor, sites: Sequence[str]) -> dict[str, torch.Size]:
    with torch.no_grad():
        cache = agent.run_with_cache(frames[:1], sites)[1]
    for site, output in cache.items():
        if (size := 4 * len(frames) * output.numel()) > MAX_SITE_BYTES:
            raise InputError(
                f"{len(frames):,} examples at {site} would take {size / 2**30:.0f} GiB, and the limit is "
                f"{MAX_SITE_BYTES // 2**30}: use fewer, or leave that site out"
            )
    return {site: cache[site].shape[1:] for site in sites}
