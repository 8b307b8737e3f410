"""A probe, read as the eigenfilters of the gate before it.

The probe's weights, as [channel, position], have the SVD Σⱼ sⱼ uⱼ vⱼᵀ. With (λⱼᵢ, fⱼᵢ) the gate's spectrum along uⱼ,
and X the gate's input, the probe's output is exactly

    bias + probe·X + Σⱼ Σᵢ sⱼ λⱼᵢ ⟨vⱼ, (fⱼᵢ∗X)²⟩

where probe·X is the skip path, which a probe of the gate itself does not have.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from bimpala import eigen
from bimpala.display.progress import progress
from bimpala.eigen import Spectrum
from bimpala.eigen.layers import as_float64, find_gate
from bimpala.errors import InputError, check_range, choice
from bimpala.nn import Agent
from bimpala.nn.agent import Frames
from bimpala.nn.sites import Network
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


def preceding_gate(agent: Network, site: str) -> str:
    """The bilinear layer whose output is all or part of a site."""
    site = choice("site", site, agent.sites)
    if not isinstance(agent, Agent):  # where its skip paths lie is not known
        return find_gate(agent, site)[0]
    if site.endswith("pool") or site in ("stem", "logits", "value"):
        raise InputError(f"no gate writes straight to {site}: choose a block, a gate, a stage or fc")
    block = f"{site}.block1" if site.startswith("stage") and "." not in site else site
    return find_gate(agent, block if block.endswith(("gate", "fc")) else f"{block}.gate")[0]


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
    gate = preceding_gate(agent, probe.site)
    weight, bias = probe.linear_map(label)
    if not weight.any():
        raise InputError(f"the probe of {probe.site} has only zero weights, so it reads nothing")
    u, singular_values, v = torch.linalg.svd(weight.reshape(len(weight), -1), full_matrices=False)
    signs = torch.where(v.amax(dim=1) >= -v.amin(dim=1), 1, -1)[:, None]
    channels, positions = u.T * signs, v * signs
    spectra = eigen.decompose(agent, gate, channels)

    contributions, squares = torch.zeros_like(spectra.values), torch.zeros_like(spectra.values)
    skip = gap = missed = total = 0.0
    batches = [
        (frames[start : start + _BATCH], sign / len(frames))
        for frames, sign in ((present, 1), (absent, -1))
        for start in range(0, len(frames), _BATCH)
    ]
    for frames, share in progress(batches, "measuring eigenfilters", unit="batch"):
        x = as_float64(eigen.layer_input(agent, gate, frames))
        reading = read(agent, probe, frames, label)
        carried = x.new_zeros(len(x)) if probe.site == gate else x.flatten(1) @ weight.flatten()
        rebuilt = bias + carried
        for j, (value, position) in enumerate(zip(singular_values, positions, strict=True)):
            written = spectra[j].contributions(x).reshape(len(x), -1, len(position))
            terms = value * (written @ position)
            rebuilt += terms.sum(dim=1)
            contributions[j] += share * terms.sum(dim=0)
            squares[j] += abs(share) / 2 * written.square_().mean(dim=2).sum(dim=0)
        skip += share * float(carried.sum())
        gap += share * float(reading.sum())
        missed += float((reading - rebuilt).square().sum())
        total += float(reading.square().sum())
    positions = positions.unflatten(1, weight.shape[1:] or (1, 1))
    residual = missed**0.5 / max(total**0.5, 1e-30)
    return Decomposition(
        gate=gate,
        singular_values=singular_values,
        channels=channels,
        positions=positions,
        spectra=spectra,
        contributions=contributions,
        sizes=squares.sqrt(),
        skip=skip,
        gap=gap,
        residual=residual,
    )
