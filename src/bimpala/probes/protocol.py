"""A probe, read as the eigenfilters of the gate before it.

The probe's weights, as [channel, position], have the SVD Σⱼ sⱼ uⱼ vⱼᵀ. With (λⱼᵢ, fⱼᵢ) the gate's spectrum along uⱼ,
and X the gate's input, the probe's output is exactly

    bias + probe·X + Σⱼ Σᵢ sⱼ λⱼᵢ ⟨vⱼ, (fⱼᵢ∗X)²⟩

where probe·X is the skip path, which a probe of the gate itself does not have.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from bimpala import eigen
from bimpala.display.progress import progress
from bimpala.eigen import Spectrum
from bimpala.eigen.layers import as_float64, find_gate
from bimpala.errors import InputError, check_range, choice
from bimpala.nn import Gate
from bimpala.nn.agent import Frames
from bimpala.nn.sites import Network, as_tensor
from bimpala.probes.probe import Probe
from bimpala.storage.tensors import fingerprint

RANKINGS = ("contribution", "importance")
_BATCH = 8


@dataclass(frozen=True)
class Decomposition:
    """A probe's components j, each one's eigenfilters i, and what they add to the probe's gap.

    A gap is the probe's mean output on frames with the concept, less the mean on frames without.

    Attributes:
        gate: The bilinear layer that writes to the probe's site.
        channels: The singular vectors uⱼ.
        positions: The singular vectors vⱼ, each with its largest entry positive.
        spectra: The gate's spectrum along each uⱼ.
        contributions: Each term's part of the gap. With `skip`, they sum to `gap`.
        sizes: The root mean square of λⱼᵢ (fⱼᵢ∗X)², which is what a term writes, whatever the probe reads.
        residual: ‖the probe's outputs − their terms‖ / ‖its outputs‖, over all frames.
    """

    gate: str
    singular_values: Float[Tensor, " component"]
    channels: Float[Tensor, "component channel"]
    positions: Float[Tensor, "component h w"]
    spectra: Spectrum
    contributions: Float[Tensor, "component term"]
    sizes: Float[Tensor, "component term"]
    skip: float
    gap: float
    residual: float

    @property
    def explained_variance(self) -> Float[Tensor, " component"]:
        return self.singular_values.square() / self.singular_values.square().sum()

    @property
    def components_for_90(self) -> int:
        """How many components hold 90% of the weights' variance."""
        return int((self.explained_variance.cumsum(dim=0) < 0.9).sum()) + 1

    @property
    def importance(self) -> Float[Tensor, "component term"]:
        """sⱼλⱼᵢ, which needs no frames."""
        return self.singular_values[:, None] * self.spectra.values

    @property
    def skip_share(self) -> float:
        """The part of the gap that was already in the block's input. It can lie outside [0, 1]."""
        return self.skip / self.gap if self.gap else float("nan")

    def ranking(self, by: str = "contribution") -> Int[Tensor, "rank 2"]:
        """Each term's (j, i), by falling contribution to the gap or by falling |importance|."""
        scores = self.contributions if choice("ranking", by, RANKINGS) == "contribution" else self.importance.abs()
        order = scores.flatten().argsort(descending=True, stable=True)
        return torch.stack(torch.unravel_index(order, scores.shape), dim=1)

    def top(self, k: int, *, by: str = "contribution") -> Spectrum:
        """The first k eigenfilters of `ranking`, from whichever components."""
        check_range("k", k, 1, 10**9)
        j, i = self.ranking(by)[:k].T
        return Spectrum(self.spectra.values[j, i], self.spectra.filters[j, i], self.spectra.offsets[j, i])


class Writer(NamedTuple):
    """The gate whose output a site is, and whether a skip path adds the gate's input to that."""

    gate: str
    skip: bool


@torch.no_grad()
def writers(agent: Network, frames: Frames) -> dict[str, Writer]:
    """The sites that are a gate's output, or that plus its input. They are found by running the agent on the frames."""
    found: dict[str, Writer] = {}
    latest: dict[Writer, Tensor] = {}  # what each would be, for the gate that ran last

    def after_gate(gate: str, _: Gate, inputs: tuple[Tensor, ...], y: Tensor) -> None:
        latest.clear()
        latest[Writer(gate, skip=False)] = y.clone()
        if inputs[0].shape == y.shape:
            latest[Writer(gate, skip=True)] = inputs[0] + y

    def after_site(site: str, output: Tensor) -> None:
        for writer, expected in latest.items():
            if output.equal(expected):
                found.setdefault(site, writer)

    with ExitStack() as hooks:
        for name, layer in agent.named_modules():
            if isinstance(layer, Gate):
                hooks.enter_context(layer.register_forward_hook(partial(after_gate, name)))
        hooks.enter_context(agent.hooks({site: partial(after_site, site) for site in agent.sites}))
        agent(frames)
    return found


def writer_of(agent: Network, site: str, frames: Frames) -> Writer:
    """Refuse a site whose probe is no sum of eigenfilters."""
    found = writers(agent, frames)
    site = choice("site", site, agent.sites)
    if site not in found and found:
        raise InputError(f"no gate writes straight to {site}: choose from {', '.join(found)}")
    find_gate(agent, found[site].gate if found else site)  # which refuses a network without a bilinear gate there
    return found[site]


def check_probe(agent: Network, probe: Probe) -> None:
    """Refuse a probe that was fitted to other weights, whose numbers would mean nothing here."""
    if probe.source.get("weights") != fingerprint(agent.state_dict()):
        raise InputError(f"this probe of {probe.site} was fitted to an agent with other weights")


@torch.no_grad()
def read(agent: Network, probe: Probe, frames: Frames, label: str | None) -> Float[Tensor, " batch"]:
    """The probe's own output on frames."""
    return as_float64(probe(agent.run_with_cache(frames, [probe.site])[1][probe.site])[:, probe.output(label)])


def decompose_probe(
    agent: Network, probe: Probe, present: Frames, absent: Frames, *, label: str | None = None
) -> Decomposition:
    """Split a probe into eigenfilters, and measure them on frames where the concept is present and absent.

    Args:
        agent: The bilinear agent that the probe was fitted to.
        probe: A probe of a block, a gate, a stage or fc.
        present: Frames with the concept.
        absent: Frames without it.
        label: For a probe of classes, the class to split.
    """
    check_probe(agent, probe)
    if not len(present) or not len(absent):
        raise InputError("a gap needs frames with the concept and frames without")
    gate, has_skip = writer_of(agent, probe.site, present[:_BATCH])
    weight, bias = probe.linear_map(label)
    if not weight.any():
        raise InputError(f"the probe of {probe.site} has only zero weights, so it reads nothing")
    u, singular_values, v = torch.linalg.svd(weight.reshape(len(weight), -1), full_matrices=False)
    signs = torch.where(v.amax(dim=1) >= -v.amin(dim=1), 1, -1)[:, None]
    channels = u.T * signs
    positions = v * signs
    spectra = eigen.decompose(agent, gate, channels)

    frames = torch.cat([as_tensor(present), as_tensor(absent)])
    in_gap = torch.tensor([1 / len(present)] * len(present) + [-1 / len(absent)] * len(absent), dtype=torch.float64)
    measured = []
    for batch in progress(frames.split(_BATCH), "measuring eigenfilters", unit="batch"):
        x = as_float64(eigen.layer_input(agent, gate, batch))
        carried = x.flatten(1) @ weight.flatten() if has_skip else x.new_zeros(len(x))
        terms, squares = _terms(spectra, singular_values[:, None] * positions, x)
        measured.append((read(agent, probe, batch, label), carried, terms, squares))
    readings, carried, terms, squares = map(torch.cat, zip(*measured, strict=True))

    missed = readings - bias - carried - terms.sum(dim=(1, 2))
    return Decomposition(
        gate=gate,
        singular_values=singular_values,
        channels=channels,
        positions=positions.unflatten(1, weight.shape[1:] or (1, 1)),
        spectra=spectra,
        contributions=torch.tensordot(in_gap, terms, dims=1),
        sizes=torch.tensordot(in_gap.abs() / 2, squares, dims=1).sqrt(),
        skip=float(in_gap @ carried),
        gap=float(in_gap @ readings),
        residual=float(missed.norm() / readings.norm().clamp(min=1e-30)),
    )


def _terms(
    spectra: Spectrum, readers: Float[Tensor, "component position"], x: Float[Tensor, "batch ..."]
) -> tuple[Float[Tensor, "batch component term"], Float[Tensor, "batch component term"]]:
    """What each eigenfilter adds to the probe's output, and the mean square of what it writes."""
    terms = []
    squares = []
    for j, reader in enumerate(readers):  # one at a time, since all the maps together can fill the memory
        written = spectra[j].contributions(x).reshape(len(x), -1, len(reader))
        terms.append(written @ reader)
        squares.append(written.square_().mean(dim=2))
    return torch.stack(terms, dim=1), torch.stack(squares, dim=1)
