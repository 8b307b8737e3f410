"""One site's activations and labels, for training a `Probe` with Lightning."""

import lightning as L
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from bimpala.envs import ProcGen
from bimpala.errors import InputError, check_range, choice
from bimpala.probes.activations import collect
from bimpala.probes.concepts import PAIRS, Concept, environment
from bimpala.probes.examples import MAX_EXAMPLES, Examples
from bimpala.run import load


class ProbeData(L.LightningDataModule):
    """The examples and the split of `bimpala probe`, at one site.

    Args:
        agent: A bundled name, a run folder, a checkpoint or an agent file.
        site: The site to read.
        concept: cheese_at, mouse_at, next_move or distance; in heist, keys_held, next_target or gem_quadrant.
        cell: For cheese_at and mouse_at; by default (8, 14), or the like of it in smaller mazes.
        pairs: How many levels to draw, each of which gives two mazes.
        game: maze or heist, if the agent names no game or another.
        examples: A .npz file of frames, labels and levels, in place of the four options above.
        batch_size: By default the whole training set.
        seed: For the levels and their split.
    """

    def __init__(
        self,
        *,
        agent: str = "maze",
        site: str = "stage1.block0",
        concept: str = "cheese_at",
        cell: tuple[int, int] | None = None,
        pairs: int = PAIRS,
        game: str | None = None,
        examples: str | None = None,
        batch_size: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if batch_size is not None:
            check_range("batch_size", batch_size, 1, MAX_EXAMPLES)
        if examples is not None and (concept, cell, pairs, game) != ("cheese_at", None, PAIRS, None):
            raise InputError("the file of `examples` settles `concept`, `cell`, `pairs` and `game`: leave those out")
        self.network = load(agent)
        self.site = choice("site", site, self.network.sites)
        self.env = None
        if examples is None:
            self.env = environment(self.network, ProcGen.of(self.network, game=game) if game else None)
        self.concept = Concept(concept, cell=cell, env=self.env)
        self.pairs = pairs
        self.examples = examples
        self.batch_size = batch_size
        self.seed = seed

    def setup(self, stage: str) -> None:
        if hasattr(self, "activations"):
            return
        if self.examples is None:
            assert self.env is not None
            examples = self.concept.examples(self.env, pairs=self.pairs, seed=self.seed)
        else:
            examples = Examples.load(self.examples)
        self.split = examples.split(seed=self.seed)
        self.activations = collect(self.network, self.split.frames, [self.site])[self.site]

    def train_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        return self._loader(self.split.train, self.batch_size)

    def val_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        return self._loader(self.split.validation, None)

    def _loader(self, part: slice, batch_size: int | None) -> DataLoader[tuple[Tensor, ...]]:
        dataset = TensorDataset(self.activations[part], self.split.targets[part].float())
        return DataLoader(dataset, batch_size or len(dataset), shuffle=batch_size is not None)
