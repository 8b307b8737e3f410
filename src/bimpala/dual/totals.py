"""Adding scores up as they stream by, in memory that does not grow with the history.

A sample waits until no earlier step can hold its id. Then it is final: it joins the totals, it stays in memory
only if it is among the top, and its row of the table is handed on.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from bimpala.dual.core.scoring import RecordScores
from bimpala.dual.replay.experience import Experience
from bimpala.dual.results import AttentionMap, Sample
from bimpala.dual.spool import Chunk

SPANS = 100
_MAP_SPANS = 40
_SCORE, _ATTENTION, _COUNT, _COSINE, _WHERE = range(5)  # a sample's features, the last followed by the rest of its map
_RANKINGS = {"supporting": (_SCORE, 1), "opposing": (_SCORE, -1), "attended": (_ATTENTION, 1)}


def _distinct(ids: Int[np.ndarray, " sample"]) -> tuple[Int[np.ndarray, " id"], Int[np.ndarray, " sample"]]:
    """np.unique and its inverse, without the sort where the ids are close together, as a run's are."""
    low = int(ids.min())
    if int(ids.max()) - low > 8 * len(ids):
        return np.unique(ids, return_inverse=True)
    present = np.bincount(ids - low) > 0
    return np.flatnonzero(present) + low, (present.cumsum() - 1)[ids - low]


class Totals:
    """The running totals of one question.

    Args:
        by_sample: Give the table a row for each sample. Otherwise, under PPO, it has one for each part of an episode.
        mapped: The ids that an `AttentionMap` covers, if one is wanted.
    """

    def __init__(
        self,
        queries: int,
        layers: int,
        steps: range,
        top: int,
        experience: Experience | None,
        by_sample: bool,
        mapped: range | None = None,
    ) -> None:
        self.steps = steps
        self.top = top
        self.experience = experience
        self.by_sample = by_sample
        self.mapped = mapped
        self.spans = min(SPANS, len(steps))
        shapes = {
            "layer": (layers,),
            "action": (256,),
            "advantage": (3,),
            "time": (self.spans, 4),  # score, attention, the count of records that have it, and its square
            "samples": (6,),  # count, |score|, its square, and the count, sum and squares of mean attention
        }
        if mapped:
            shapes["map"] = (256 * _MAP_SPANS, 4)  # by action and span: score, attention, cosine and count
        self.sums = {name: torch.zeros(queries, *shape, dtype=torch.float64) for name, shape in shapes.items()}
        self.best: dict[str, tuple[Int[Tensor, "query k"], Float[Tensor, "query k feature"]]] = {}
        self.map_shape: list[int] = []
        self._chunks: list[Chunk] = []
        self._fresh: deque[tuple[int, RecordScores]] = deque()
        self._waiting: list[tuple[Int[Tensor, " sample"], Float[Tensor, "sample query feature"]]] = []

    def add(self, step: int, found: RecordScores) -> None:
        """Put off until `settle`. Between two large products, each small operation would start with a cold cache."""
        self._fresh.append((step, RecordScores._make(x.detach().cpu() if isinstance(x, Tensor) else x for x in found)))

    def _enter(self, step: int, found: RecordScores) -> None:
        # NumPy, because this runs for every record and torch's overhead would be most of it.
        scores = found.scores
        columns = np.zeros((_WHERE, *scores.shape))
        columns[_SCORE] = scores.numpy()
        if found.attention is not None:
            columns[_ATTENTION], columns[_COUNT] = found.attention.numpy(), 1
        if found.cosine is not None:
            columns[_COSINE] = found.cosine.numpy()
        sums = np.concatenate([columns[:_COSINE].sum(axis=2), np.square(columns[None, _ATTENTION]).sum(axis=2)])
        self.sums["time"].numpy()[:, (step - self.steps.start) * self.spans // len(self.steps)] += sums.T
        self.sums["layer"].numpy()[:, found.layer] += sums[_SCORE]
        features = torch.from_numpy(columns.transpose(1, 2, 0))
        if found.where is not None:
            self.map_shape = self.map_shape or list(found.where.shape[2:])
            fits = list(found.where.shape[2:]) == self.map_shape  # inputs of other sizes have no place on the map
            where = found.where if fits else torch.zeros(*scores.shape, *self.map_shape)
            features = torch.cat([features, where.flatten(2)], dim=2)
        self._waiting.append((found.ids, features.transpose(0, 1)))

    def settle(self, above: int) -> None:
        """No step still to come has an id over `above`."""
        while self._fresh:
            self._enter(*self._fresh.popleft())
        if not self._waiting:
            return
        ids, features = (torch.cat(column) for column in zip(*self._waiting, strict=True))
        if ids.max() <= above and len(ids) < 2 * len(self._waiting[0][0]):
            return  # nothing is final, and too little is new to pay for merging
        ids, inverse = (torch.from_numpy(x) for x in _distinct(ids.numpy()))
        features = features.new_zeros(len(ids), *features.shape[1:]).index_add_(0, inverse, features)
        split = int(torch.searchsorted(ids, above, right=True))
        self._waiting = [(ids[:split].clone(), features[:split].clone())] if split else []
        if split < len(ids):
            self._finish(ids[split:], features[split:].transpose(0, 1))

    def _finish(self, ids: Int[Tensor, " sample"], features: Float[Tensor, "query sample feature"]) -> None:
        scores, attention, passes = (features[..., i] for i in (_SCORE, _ATTENTION, _COUNT))
        attention /= passes.clamp(min=1)
        sizes = (torch.ones_like(scores), scores.abs(), scores.square())
        columns = (*sizes, (passes > 0).double(), attention, attention.square())
        self.sums["samples"] += torch.stack([column.sum(dim=1) for column in columns], dim=1)
        for name in _RANKINGS:
            best = self._top(name, ids.expand_as(scores), features)
            if name in self.best:
                best = self._top(name, *(torch.cat(pair, dim=1) for pair in zip(self.best[name], best, strict=True)))
            self.best[name] = best
        if self.experience is None:
            if self.by_sample:
                self._chunks.append(_sample_rows(ids, features))
            return
        about = self.experience.describe(ids.numpy())
        actions = torch.from_numpy(about["action"])
        self.sums["action"].index_add_(1, actions, scores)
        self.sums["advantage"].index_add_(1, torch.from_numpy(np.sign(about["advantage"])).long() + 1, scores)
        if self.mapped:
            spans = (ids - self.mapped.start) * _MAP_SPANS // len(self.mapped)
            each = (scores, attention, features[..., _COSINE] / passes.clamp(min=1), torch.ones_like(scores))
            self.sums["map"].index_add_(1, actions * _MAP_SPANS + spans, torch.stack(each, 2))
        if self.by_sample:
            groups = {"level": about["level"], "episode": about["episode"], "samples": np.ones(len(ids), np.int32)}
            self._chunks.append(_sample_rows(ids, features) | groups)
        else:
            self._chunks.append(_episode_rows(about, scores))

    def take_chunks(self) -> list[Chunk]:
        """The rows of the table that have become final since the last call."""
        chunks = self._chunks
        self._chunks = []
        return chunks

    def _top(self, ranking: str, ids: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        feature, sign = _RANKINGS[ranking]
        chosen = (sign * features[..., feature]).topk(min(self.top, ids.shape[1]), dim=1).indices
        return ids.gather(1, chosen), features.take_along_dim(chosen[..., None], dim=1)

    def ranked(self, name: str, query: int) -> list[Sample]:
        """The samples at the top of a ranking, with their scores, standardised attention and maps."""
        count, total, squares = self.sums["samples"][query, 3:].tolist()
        if name not in self.best or (name == "attended" and not count):
            return []
        mean = total / max(count, 1)
        spread = max(squares / max(count, 1) - mean**2, 0) ** 0.5 or 1.0
        ids, features = (part[query].numpy() for part in self.best[name])
        return [
            Sample(
                int(sample),
                float(row[_SCORE]),
                float((row[_ATTENTION] - mean) / spread) if row[_COUNT] else None,
                row[_WHERE:].reshape(self.map_shape) if self.map_shape else None,
            )
            for sample, row in zip(ids, features, strict=True)
            if name == "attended" or _RANKINGS[name][1] * row[_SCORE] > 0
        ]

    def attention_map(self, query: int, names: Sequence[str]) -> AttentionMap | None:
        """`names` has one for each action. Actions that share a name share a row."""
        if not self.mapped:
            return None
        cells = self.sums["map"][query].view(256, _MAP_SPANS, 4).numpy()
        rows: dict[str, np.ndarray] = {}
        for action in np.flatnonzero(cells[..., 3].any(axis=1)):
            name = names[action] if names else str(action)
            rows[name] = rows.get(name, 0) + cells[action]
        score, attention, cosine, count = np.moveaxis(np.stack(list(rows.values())), 2, 0)
        seen = np.where((count > 0) & bool(self.sums["samples"][query, 3]), count, np.nan)
        edges = self.mapped.start - (-np.arange(_MAP_SPANS + 1) * len(self.mapped) // _MAP_SPANS)
        return AttentionMap(edges, tuple(rows), attention / seen, cosine / seen, score)

    def state(self) -> dict[str, Any]:
        return {"sums": self.sums, "best": self.best, "map_shape": self.map_shape, "waiting": self._waiting}

    def restore(self, state: dict[str, Any]) -> None:
        self.sums = state["sums"]
        self.best = state["best"]
        self.map_shape = state["map_shape"]
        self._waiting = state["waiting"]


def _sample_rows(ids: Int[Tensor, " sample"], features: Float[Tensor, "query sample feature"]) -> Chunk:
    attention = features[..., _ATTENTION].where(features[..., _COUNT] > 0, torch.nan)
    return {
        "sample": ids.numpy(),
        "score": features[..., _SCORE].numpy().copy(),
        "attention": attention.float().numpy(),
    }


def _episode_rows(about: dict[str, np.ndarray], scores: Float[Tensor, "query sample"]) -> Chunk:
    episodes, inverse = _distinct(about["episode"])
    levels = np.empty_like(episodes)
    levels[inverse] = about["level"]
    sums = np.stack([np.bincount(inverse, row) for row in scores.numpy()])
    return {"level": levels, "episode": episodes, "samples": np.bincount(inverse), "score": sums}
