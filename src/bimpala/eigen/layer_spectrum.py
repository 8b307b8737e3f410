"""A spectrum with its checks: whether it sums to the layer's output, and whether it decays faster than chance."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from typing_extensions import Self

from bimpala.display import Parts
from bimpala.display.words import counted, term_name
from bimpala.eigen.activations import residual
from bimpala.eigen.spectrum import Spectrum, decompose, effective_rank, eigenvalues, largest_values
from bimpala.nn import MLP
from bimpala.results import UNSAVED, Figures, Files, Result
from bimpala.storage.tensors import write_tensors

if TYPE_CHECKING:
    from pandas import DataFrame

_RANDOM_DIRECTIONS = 16
_LISTED = 8
_TENSORS_FORMAT = 1


def _empty() -> Tensor:
    return torch.empty(0)


@dataclass(frozen=True, kw_only=True, eq=False)
class LayerSpectrum(Result, Spectrum):
    """The `Spectrum` of one direction, as the command `decompose` gives it. A loaded one has no filters.

    Attributes:
        direction: In words. `vector` has its numbers.
        shown: How many eigenfilters are drawn. The JSON calls it `top`.
        residual: Of their sum against the layer's output, on `levels` frames: one from each level, or noise.
        no_game: Why the frames are noise, if they are.
        random_effective_ranks: Those of random directions in the same layer.
        inputs: An MLP's names for its inputs.
        eigenvectors: An MLP's top eigenvectors over those inputs, in their own units.
        constants: What each of those adds before it is squared. The JSON calls them `offsets`.
        weights: The agent's fingerprint.
        drawings: The figures, which need the agent and its frames.
    """

    COMMAND = "decompose"

    filters: Float[Tensor, "..."] = field(default_factory=_empty, repr=False, metadata=UNSAVED)
    offsets: Float[Tensor, " term"] = field(default_factory=_empty, repr=False, metadata=UNSAVED)
    vector: Float[Tensor, " out"] = field(default_factory=_empty, repr=False, metadata=UNSAVED)
    site: str
    direction: str
    shown: int
    residual: float
    levels: int
    no_game: str
    random_effective_ranks: list[float]
    inputs: list[str] | None = None
    eigenvectors: list[list[float]] | None = None
    constants: list[float] | None = None
    weights: str
    drawings: Figures = field(default_factory=dict, repr=False, metadata=UNSAVED)

    @classmethod
    def of(cls, model: nn.Module, site: str, vector: Tensor, frames: np.ndarray, seed: int, **labels: Any) -> Self:
        """Decompose and check. `labels` are the fields `direction`, `shown`, `no_game` and `weights`."""
        spectrum = decompose(model, site, vector)
        chance = [eigenvalues(model, site, other) for other in random_directions(vector, seed)]
        found = cls(
            **vars(spectrum),
            vector=vector,
            site=site,
            residual=residual(model, site, vector, frames),
            levels=len(frames),
            random_effective_ranks=[float(effective_rank(values)) for values in chance],
            **labels,
        )
        if not isinstance(model, MLP) or not model.input_names:
            return found
        top = spectrum.top(found.shown)
        eigenvectors = (top.filters * model.get_buffer("scale").cpu()).tolist()
        return replace(found, inputs=model.input_names, eigenvectors=eigenvectors, constants=top.offsets.tolist())

    def summary(self) -> Parts:
        term = term_name([self.site])
        chance = self.random_effective_ranks
        yield (
            f"The output of {self.site} along “{self.direction}” is a sum over {counted(int(self.rank), term)}. "
            f"Their effective rank is {self.effective_rank:.1f}, against {min(chance):.1f} to {max(chance):.1f} "
            f"for {len(chance)} random directions."
        )
        yield largest_values("The largest", term, self.values.tolist(), max(self.shown, _LISTED))
        frames = counted(self.levels, "frame") + (f" of noise, since {self.no_game}" if self.no_game else " of play")
        yield f"They sum to the layer's output with a residual of {self.residual:.1e} on {frames}."

    def table(self) -> "DataFrame":
        return Spectrum.table(self)

    def figures(self) -> Figures:
        return self.drawings

    def files(self) -> Files:
        return {"spectrum.safetensors": self._write_tensors} if self.filters.numel() else {}

    def to_json(self) -> dict[str, Any]:
        data = super().to_json()
        data["top"] = data.pop("shown")
        data["offsets"] = data.pop("constants")
        data["frames"] = "noise" if self.no_game else "game"
        return data | {"rank": int(self.rank), "effective_rank": float(self.effective_rank)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return super().from_json({**data, "shown": data["top"], "constants": data.get("offsets")})

    def _write_tensors(self, path: Path) -> None:
        tensors = {"values": self.values, "filters": self.filters, "offsets": self.offsets, "direction": self.vector}
        about = {"format": _TENSORS_FORMAT, "site": self.site, "direction": self.direction, "weights": self.weights}
        write_tensors(path, tensors, about)


def random_directions(like: Float[Tensor, " out"], seed: int) -> Float[Tensor, "direction out"]:
    """Of the same length."""
    drawn = torch.from_numpy(np.random.default_rng(seed).normal(size=(_RANDOM_DIRECTIONS, len(like))))
    return drawn * like.norm() / drawn.norm(dim=1, keepdim=True)
