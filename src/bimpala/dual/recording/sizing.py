"""How large a history and its shards will be, judged by its first step."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor
from tqdm import tqdm

from bimpala.dual.core.layers import Site
from bimpala.dual.recording.checks import Checked
from bimpala.dual.recording.columns import Batch
from bimpala.dual.recording.writing import Kept, Storage
from bimpala.errors import InputError

SHARD_BYTES = 32 * 2**20
SHARD_STEPS = 512
GAINS_SHARE = 1 / 8  # a layer's gains are stored if they add at most this to its records, which saves a scan one pass
MORE_ROOM = "give the recorder a larger `budget` or fewer `layers`, or set `drop_oldest` to keep only the last steps"
_PATH_BYTES = 2**29  # a question about the whole network holds a shard's weights at every step


@dataclass(frozen=True)
class Plan:
    """What is stored of each step.

    Attributes:
        with_gains: The parameters whose gains are stored.
        step_bytes: What a step takes on disk, with its share of the state that its shard begins with.
    """

    with_gains: list[str]
    shard_steps: int
    step_bytes: float

    @classmethod
    def of(cls, sites: Iterable[Site], first: Kept, budget: int) -> "Plan":
        """For one rank, which has this budget."""
        cheap = [site for site in sites if _gains_are_cheap(site, first.checked)]
        step = 1 + sum(map(_gains_bytes, cheap)) + _record_bytes(first.checked, first.batches)
        state = first.after.nbytes
        shard = min(max(SHARD_BYTES, 8 * state), budget // 8)
        most = min(SHARD_STEPS, max(32, 3 * _PATH_BYTES // state))
        shard_steps = max(1, min(shard // step, most))
        with_gains = [name for site in cheap for name in site.parameters]
        return cls(with_gains, shard_steps, step + 4 / 3 * state / shard_steps)


def _gains_bytes(site: Site) -> int:
    return 4 * sum(parameter.numel() for parameter in site.parameters.values())


def _gains_are_cheap(site: Site, step: Checked) -> bool:
    records = sum(each.keys.nbytes + each.errors.nbytes for each in step.records if each.layer == site.layer.name)
    return _gains_bytes(site) <= GAINS_SHARE * records


def _record_bytes(step: Checked, batches: list[Batch]) -> int:
    """What one step takes on disk. Layers that share an input store it once."""
    keys: list[Tensor] = []
    for record in step.records:
        if not any(record.keys.equal(other) for other in keys):
            keys.append(record.keys)
    size = sum(each.nbytes for each in keys) + sum(each.errors.nbytes + each.ids.nbytes for each in step.records)
    if batches:
        samples = max((len(record.ids) for record in step.records), default=0)
        size += samples * batches[-1].nbytes // len(batches[-1].ids)
    return size + step.unattributed_bytes


def forecast(each: float, steps: float, storage: Storage) -> str:
    """The history's size in words. A run that will clearly be stopped by its budget is refused now."""
    budget = f"the budget of {in_bytes(storage.budget)}"
    if math.isinf(steps):
        fate = "keeps the last" if storage.may_drop else "lasts for"
        return f"{in_bytes(each)} a step; {budget} {fate} {storage.budget // each:,.0f} steps"
    total = each * steps
    if total <= storage.budget:
        return f"about {in_bytes(total)}"
    if storage.may_drop:
        return f"about {in_bytes(total)}, of which {budget} keeps the last {storage.budget / total:.0%} of the run"
    if total > 2 * storage.budget:  # the first step is only a rough guide
        raise InputError(f"the history would take about {in_bytes(total)}, which is past {budget}: {MORE_ROOM}")
    return f"about {in_bytes(total)}, so training may stop at {budget}"


def in_bytes(count: float) -> str:
    return tqdm.format_sizeof(count, "B")
