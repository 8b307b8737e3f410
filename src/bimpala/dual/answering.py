"""From what a pass through a history has gathered, to an answer for each query."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from bimpala.dual.core.history import CAUSES, History
from bimpala.dual.core.layers import Weights
from bimpala.dual.core.questions import Question
from bimpala.dual.core.scoring import Scorer
from bimpala.dual.replay.experience import Experience
from bimpala.dual.replay.history import MAX_DRIFT
from bimpala.dual.results import RESIDUAL_FLOOR, Attribution, Coverage, Sample, Timeline
from bimpala.dual.samples import Samples, TapedSamples, View
from bimpala.dual.scan import Tally
from bimpala.dual.tables import Scores
from bimpala.envs.actions import action_names
from bimpala.envs.geometry import geometry_of
from bimpala.envs.names import input_names
from bimpala.errors import InputError
from bimpala.nn.file import FORMAT as AGENT_FORMAT
from bimpala.run import Run
from bimpala.storage.tensors import fingerprint, read_tensors

_RANKINGS = ("supporting", "opposing", "attended")
_DETAILS = {"level": "level", "episode_step": "step", "action": "action", "advantage": "advantage"}  # of a Sample
_NOTABLE = 1e-2  # of the change, in a part that is no sample's


def fingerprint_of(question: Question) -> str:
    return fingerprint({str(i): x for i, x in enumerate([*question.identity(), *question.weights.values()])})


def allowed_miss(answer: Attribution, root_sum_of_squares: float, exact: bool) -> float:
    """How far honest scores can be from the change that they explain.

    Errors that share a direction grow with the distance that the quantity travelled between stored weights. Errors
    of single scores add up like a random walk, and each is at most bfloat16's rounding. A replay's drift adds to both.

    Args:
        root_sum_of_squares: Of the samples' scores.
        exact: Whether one gradient serves every step. Otherwise Simpson's rule meets the kinks of ReLUs and pools.
    """
    drift = min(answer.drift or 0.0, MAX_DRIFT)
    values = answer.timeline.measured
    travelled = float(np.abs(np.diff(values)).sum()) + abs(answer.unattributed)
    shared = ((0.01 if exact else 0.05) + drift) * travelled
    single = (2**-8 + drift) * root_sum_of_squares
    float32 = 1e-5 * float(np.abs(values).max()) + RESIDUAL_FLOOR
    return shared + single + float32


@dataclass(frozen=True)
class Source:
    """Where the answers come from."""

    run: Run
    history: History
    experience: Experience | None
    samples: Samples

    def clock(self, optimiser_steps: Any) -> np.ndarray:
        """In the unit of the coverage."""
        steps = np.asarray(optimiser_steps)
        return steps if self.experience is None else self.experience.env_steps(steps)

    def coverage(self, question: Question) -> Coverage:
        history = self.history
        covered = history.edges[0], history.edges[-1]
        first, last = covered if self.experience is None else self.experience.collected(*covered)
        unit = "optimiser steps" if self.experience is None else "environment steps"
        initial = history.initial() or _first_agent(self.run)
        share = _share(question.weights, initial, history.weights(0), history.weights(len(history.edges) - 1))
        return Coverage(first, last, int(self.clock(history.total)), unit, share, covered)

    def actions(self) -> tuple[str, ...]:
        env = self.experience and self.experience.env
        return tuple(action_names(env.actions, env)) if env else ()


def answers_of(source: Source, tally: Tally) -> list[Attribution]:
    """One for each query. Scores that do not add up are an error."""
    question = tally.scorer.question
    bases = tally.scorer.base(source.history.momenta()).tolist()
    actions = source.actions()
    shared: dict[str, Any] = {
        "coverage": source.coverage(question),
        "drift": source.history.drift,
        "actions": actions,
        "inputs": input_names(question.model),
        "geometry": geometry_of(question.model),
        "causes": _causes(tally.scorer),
        "no_credit": tally.credit.refusal,
    }
    credits = None if tally.credit.refusal else tally.credit.spool
    first = Scores(tally.spool, credits, source.samples, tally.totals.by_sample, fingerprint_of(question), query=0)
    answers = [
        _answer(source, tally, replace(first, query=query), timeline, bases[query], shared)
        for query, timeline in enumerate(_timelines(source, tally))
    ]
    answers = _with_statistics(source, tally, answers)
    _warn_of_unattributed(answers)
    return answers


def _answer(
    source: Source, tally: Tally, scores: Scores, timeline: Timeline, base: float, shared: dict[str, Any]
) -> Attribution:
    """`shared` has the fields that are the same for all the queries."""
    totals = tally.totals
    query = scores.query
    output = float(timeline.measured[-1])
    attributed = float(totals.sums["layer"][query].sum())
    unattributed = float(tally.scorer.unattributed[query])
    count, size, squares = totals.sums["samples"][query, :3].tolist()
    ranked: dict[str, Any] = {name: _described(totals.ranked(name, query), source.samples) for name in _RANKINGS}
    listed = sum(abs(sample.score) for sample in ranked["supporting"] + ranked["opposing"])
    answer = Attribution(
        label=tally.scorer.question.labels[query],
        output=output,
        base=base,
        attributed=attributed,
        unattributed=unattributed,
        residual=_residual(output - base, attributed + unattributed),
        cancellation=size / abs(attributed) if attributed else math.nan,
        shown=listed / size if size else 0.0,
        samples=int(count),
        totals=_totals(tally, scores),
        timeline=timeline,
        attention_map=totals.attention_map(query, shared["actions"]),
        sources=tally.credit.sources(query),
        _scores=scores,
        **ranked,
        **shared,
    )
    _check_sum(answer, allowed_miss(answer, math.sqrt(squares), tally.scorer.question.fixed))
    return answer


def _with_statistics(source: Source, tally: Tally, answers: Iterable[Attribution]) -> list[Attribution]:
    """Scores are taken with the network's buffers at their final values. What their own change did is no sample's."""
    history = source.history
    question = tally.scorer.question
    final = question.statistics()
    is_of_all_training = (history.edges[0], history.edges[-1]) == (0, history.total)
    first = (history.initial() if final and is_of_all_training else None) or {}
    if not final.keys() <= first.keys():
        return [replace(each, label=f"{each.label}, with the final values of its buffers") for each in answers]
    changed = [name for name, buffer in final.items() if not buffer.cpu().equal(first[name].to(buffer.dtype))]
    if not changed:
        return list(answers)

    weights = history.weights(0)
    moves = question.value(weights) - question.value_with(weights, first)
    cause = f"the buffer {changed[0]} changed during training, as running statistics do"
    whole = []
    for answer, move in zip(answers, moves.tolist(), strict=True):
        base = answer.base - move
        unattributed = answer.unattributed + move
        residual = _residual(answer.output - base, answer.attributed + unattributed)
        causes = (*answer.causes, cause)
        whole.append(replace(answer, base=base, unattributed=unattributed, residual=residual, causes=causes))
    return whole


def _residual(change: float, explained: float) -> float:
    return abs(change - explained) / max(abs(change), RESIDUAL_FLOOR)


def _timelines(source: Source, tally: Tally) -> Iterator[Timeline]:
    """One for each query."""
    steps, spans = tally.totals.steps, tally.totals.spans
    edges = source.clock(steps.start - (-np.arange(spans + 1) * len(steps) // spans))
    measured_at = source.clock(source.history.edges)
    measured = torch.stack(tally.measured[::-1], dim=1).numpy()
    for sums, values in zip(tally.totals.sums["time"].numpy(), measured, strict=True):
        score, attention, records, squares = sums.T
        mean = spread = None
        if records.any():
            mean = attention / np.maximum(records, 1)
            spread = np.sqrt(np.maximum(squares / np.maximum(records, 1) - mean**2, 0))
        yield Timeline(edges, score, mean, spread, measured_at, values)


def _totals(tally: Tally, scores: Scores) -> dict[str, dict[Any, float]]:
    sums = {name: tally.totals.sums[name][scores.query].tolist() for name in ("layer", "action", "advantage")}
    layers = [layer.name for layer in tally.scorer.question.layers]
    totals: dict[str, dict[Any, float]] = {"layer": dict(zip(layers, sums["layer"], strict=True))}
    if isinstance(scores.samples, TapedSamples):
        totals["action"] = {action: total for action, total in enumerate(sums["action"]) if total}
        totals["advantage"] = dict(zip(("negative", "zero", "positive"), sums["advantage"], strict=True))
    elif scores.samples.columns.empty:
        return totals
    return totals | scores.totals(tally.totals.top)


def _causes(scorer: Scorer) -> tuple[str, ...]:
    causes = []
    for key, (first, last, count) in scorer.causes.items():
        cause, layer = key.split(" ", 1)
        causes.append(f"{layer}, in {count:,} of the optimiser steps {first:,} to {last:,}: {CAUSES[cause]}")
    return tuple(causes)


def _check_sum(answer: Attribution, allowed: float) -> None:
    explained = answer.attributed + answer.unattributed
    change = answer.output - answer.base
    if abs(change - explained) <= allowed:
        return
    cause = "the history does not hold all that changed the weights, or the quantity jumps along the way"
    if answer.drift:
        cause = f"the replay drifted by {answer.drift:.1%} from the run, so ask on the kind of machine that trained it"
    raise InputError(
        f"the scores of {answer.label} add up to {explained:+.4g}, but it changed by {change:+.4g}, and rounding "
        f"explains a miss of only {allowed:.2g}: {cause}"
    )


def _warn_of_unattributed(answers: list[Attribution]) -> None:
    for answer in answers:
        if abs(answer.unattributed) > _NOTABLE * abs(answer.output - answer.base):
            words = f"{answer.unattributed:+.3g} of {answer.label} is no sample's: {answer.causes[0]}"
            warnings.warn(words, stacklevel=6)
            return


def _first_agent(run: Run) -> Weights:
    file = run.saved_agents().get(0)
    return {} if file is None else read_tensors(file, "agent file", AGENT_FORMAT)[0]


def _share(final: Weights, initial: Weights, first: Weights, last: Weights) -> float:
    """See `Coverage.share`."""
    if not final.keys() <= initial.keys():
        return math.nan
    whole = torch.cat([(final[name].double() - initial[name]).flatten() for name in final])
    part = torch.cat([(last[name].double() - first[name]).flatten() for name in final])
    return float(part @ whole / (whole @ whole)) if whole.any() else 1.0


def _described(ranked: list[Sample], samples: Samples) -> tuple[Sample, ...]:
    """With what is known of each."""
    about = samples.describe(np.array([sample.id for sample in ranked], int))
    details = {field: about[column].tolist() for column, field in _DETAILS.items() if column in about}
    return tuple(
        replace(sample, **{field: values[row] for field, values in details.items()})
        for row, sample in enumerate(ranked)
    )


def with_frames(answers: list[Attribution], samples: Samples) -> list[Attribution]:
    views = samples.views({sample.id for answer in answers for name in _RANKINGS for sample in getattr(answer, name)})

    def framed(ranked: Sequence[Sample]) -> Any:
        return tuple(replace(sample, **views.get(sample.id, View())._asdict()) for sample in ranked)

    return [replace(answer, **{name: framed(getattr(answer, name)) for name in _RANKINGS}) for answer in answers]
