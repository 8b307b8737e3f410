"""Attribution: one pass backward through a history, for any number of questions."""

import io
import sqlite3
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from bimpala.display.progress import progress
from bimpala.dual.core.behaviour import BehaviourMean
from bimpala.dual.core.history import CAUSES, History, Settled
from bimpala.dual.core.layers import Weights
from bimpala.dual.core.questions import Question
from bimpala.dual.core.scoring import Scorer
from bimpala.dual.described import Columns, described, shown_ids, with_samples
from bimpala.dual.recording.history import Recorded, has_layers
from bimpala.dual.replay.experience import Experience
from bimpala.dual.replay.history import MAX_DRIFT, Replayed
from bimpala.dual.replay.learner import replay_device
from bimpala.dual.results import RESIDUAL_FLOOR, Attribution, Coverage, Sample, Timeline
from bimpala.dual.tables import Scores
from bimpala.dual.totals import Totals, open_totals
from bimpala.envs import Environment
from bimpala.envs.actions import action_names
from bimpala.envs.geometry import geometry_of
from bimpala.errors import InputError, RunError, check_range, integer
from bimpala.nn.file import FORMAT as AGENT_FORMAT
from bimpala.ppo import PPO
from bimpala.run import Run
from bimpala.storage.paths import PathLike, as_path
from bimpala.storage.tensors import fingerprint, read_tensors

if TYPE_CHECKING:
    import pandas as pd

MAX_TOP, MAX_SAMPLE_SCORES = 1_000_000, 2**28  # the second, queries × samples, takes 5 GB of disk
MAX_GRADIENT_VALUES = 500_000_000  # queries × weights asked about; a scorer holds a few float32 copies
_PROGRESS_FORMAT, _DOUBTFUL = 3, 1e-2


@torch.no_grad()
def attribute(
    run: PathLike,
    questions: Question | Sequence[Question],
    *,
    replay: bool | None = None,
    steps: tuple[int, int] | None = None,
    top: int = 10,
    frames: bool = True,
    tables: bool = True,
    maps: bool = False,
    env: Environment | None = None,
    module: PPO | None = None,
    device: str | torch.device | None = None,
    progress_in: PathLike | None = None,
) -> list[Attribution]:
    """Score every training sample for each query of each question, and return an answer for each query.

    Args:
        run: A run, or the folder that holds `history/`.
        replay: Rebuild the history from a PPO run's tape, instead of reading what was recorded. By default, only
            if the records do not reach back to the run's start, or lack a layer of a behaviour of the whole network.
            An interrupted replay continues where it stopped when it is asked again.
        steps: Under replay, only these environment steps, widened to the nearest snapshots.
        top: How many samples, episodes and levels to keep at each end.
        frames: Regenerate the frames of the samples kept, or read the observations that were recorded with them.
        tables: Keep all the scores in a temporary file, for each answer's `table`.
        maps: Also fill each answer's `attention_map` and, for an agent's `fc`, each sample's `where`.
        env: The run's environment, if it is not ProcGen.
        module: To replay a subclass of PPO that adds to the loss, an instance of it.
        progress_in: Where a replay keeps its progress. By default, with the run's analyses.
        device: Where to work. By default, records are read on the CPU, and a run is replayed as it was trained.
    """
    questions = [questions] if isinstance(questions, Question) else list(questions)
    run = Run(run, check=False)
    history, experience = open_history(run, questions, replay, steps, env, device, module)
    top = integer("top", top, 1, MAX_TOP)
    if isinstance(history, Replayed) and not replay and all(question.fixed for question in questions):
        print(
            f"This run kept records of its last steps only, so it is replayed, which takes {history.cost()}. "
            "Ctrl-C keeps the progress. For a quick answer about the last steps, pass --no_replay (replay=False).",
            file=sys.stderr,
        )
    replay = isinstance(history, Replayed)
    final = len(history.edges) - 1
    first, last = history.weights(0), history.weights(final)
    low, high = experience.collected(history.edges[0], history.edges[-1]) if experience else (0, 0)
    scores = (high - low) * sum(len(question.labels) for question in questions)
    columns = Columns(history) if isinstance(history, Recorded) and experience is None else None
    with _database(
        run.analyses if progress_in is None else as_path(progress_in),
        questions,
        history,
        (top, tables, maps) if replay else None,
    ) as database:
        scorers, all_totals, offset = [], [], 0
        for question in questions:
            span, count = range(history.edges[0], history.edges[-1]), len(question.labels)
            scorers.append(Scorer(question, first, last, len(span), history.device, maps))
            keep_samples = bool(columns) or (tables and scores <= MAX_SAMPLE_SCORES)
            kept = tables, keep_samples, range(low, high) if maps else None
            all_totals.append(Totals(count, len(question.layers), span, top, experience, database, offset, *kept))
            offset += count
        measured = _scan(history, scorers, all_totals, database, resumable=replay)
        momenta, initial = history.momenta(), history.initial() or _first_agent(run)
        answers: list[Attribution] = []
        about = columns.read() if columns else None
        for scorer, running, values in zip(scorers, all_totals, measured, strict=True):
            share = _share(scorer.question.weights, initial, first, last)
            answers += _answers(scorer, scorer.base(momenta), values, running, history, experience, share, about)
    _warn(answers)
    if frames and columns:
        return _with_frames(answers, columns.observations(shown_ids(answers)))
    if frames and experience and experience.env:
        ids = progress(sorted(shown_ids(answers)), "regenerating", unit="frame")
        return _with_frames(answers, {sample: experience.frame(sample) for sample in ids}, experience)
    return answers


def open_history(
    run: Run,
    questions: Sequence[Question],
    replay: bool | None,
    steps: tuple[int, int] | None,
    env: Environment | None,
    device: str | torch.device | None,
    module: PPO | None,
) -> tuple[Any, Experience | None]:
    if not run.history.is_dir():
        raise InputError(f"{run} has no history: attribution needs the folder of a run that kept one")
    if len({fingerprint(question.state) for question in questions}) != 1:
        raise InputError("give one or more questions, all about the same weights")
    size = sum(len(q.labels) * weight.numel() for q in questions for weight in q.weights.values())
    check_range("queries × the weights that they ask about", size, 1, MAX_GRADIENT_VALUES)
    experience = Experience(run, env) if replay or run.tape().is_dir() else None
    behaviours = [each for each in questions if isinstance(each, BehaviourMean) and not each.fixed]
    if replay is None and experience is not None and behaviours:
        recorded_enough = steps is None and all(has_layers(run, each) for each in behaviours)
        replay = not recorded_enough or _replays_here(experience, device, module)
    if replay and experience is not None:
        return Replayed(experience, questions, steps, device, module), experience
    if steps is not None:
        raise InputError("a range of steps needs --replay")
    recorded = Recorded(run, questions, device or "cpu")
    if experience is not None:
        experience.end(questions[0].state)  # the tape that describes the samples must be of the same run
        if (
            replay is None
            and recorded.edges[0] > experience.settings.step
            and _replays_here(experience, device, module)
        ):
            return Replayed(experience, questions, None, device, module), experience
    return recorded, experience


def fingerprint_of(question: Question) -> str:
    return fingerprint({str(i): x for i, x in enumerate([*question.identity(), *question.weights.values()])})


def _replays_here(experience: Experience, device: str | torch.device | None, module: PPO | None) -> bool:
    """A CPU would need days for a GPU's run."""
    same = replay_device(experience, device).type == experience.settings.device
    equipped = experience.env is not None and (module is not None or not experience.settings.own_loss)
    return same and equipped and not experience.settings.obstacle


@contextmanager
def _database(
    folder: Path, questions: Sequence[Question], history: History, options: tuple[int, ...] | None
) -> Iterator[sqlite3.Connection]:
    """Under replay the database outlives an interruption, in a file named after all that decides its contents."""
    database = path = None
    if options is not None:
        tensors = [x for q in questions for x in (*q.identity(), *q.weights.values())]
        tensors.append(torch.tensor([_PROGRESS_FORMAT, *options, *history.edges]))
        file = folder / f"replay-{fingerprint({str(i): x for i, x in enumerate(tensors)})}.sqlite"
        with suppress(OSError, sqlite3.OperationalError):  # the folder is read-only, or the same replay is under way
            folder.mkdir(exist_ok=True)
            database, path = open_totals(str(file)), file
    database = database or open_totals("")
    try:
        yield database  # the answers keep it open, for their tables
        database.commit()
    except BaseException as error:
        database.close()
        if isinstance(error, sqlite3.Error):
            raise RunError(f"cannot keep running totals in {path or 'a temporary file'}: {error}") from error
        raise
    for file in folder.glob(f"{path.name}*") if path else ():  # and its journal
        file.unlink(missing_ok=True)


def _scan(
    history: History, scorers: list[Scorer], all_totals: list[Totals], database: sqlite3.Connection, resumable: bool
) -> list[list[torch.Tensor]]:
    """Feed every step to every scorer. Returns each question's values at the history's edges, last first."""
    remaining = len(history.edges) - 1
    measured = [[scorer.question.value(history.weights(remaining))] for scorer in scorers]
    parts: list[Scorer | Totals] = [*scorers, *all_totals]
    for (blob,) in database.execute("SELECT state FROM progress").fetchall():
        remaining, measured, history.drift, states = torch.load(io.BytesIO(blob), "cpu", weights_only=True)
        for part, state in zip(parts, states, strict=True):
            part.restore(state)

    done, total = history.edges[-1] - history.edges[remaining], history.edges[-1] - history.edges[0]
    with progress(
        None, "replaying" if resumable else "scoring", total=total, initial=done, unit="step", smoothing=0
    ) as bar:
        for segment in reversed(range(remaining)):
            for step in history.backward(segment):
                for scorer, running in zip(scorers, all_totals, strict=True):
                    if isinstance(step, Settled):
                        running.settle(step.above)
                    else:
                        for scores in scorer.take(step):
                            running.add(step.number, scores)
                bar.update(not isinstance(step, Settled))
            weights = history.weights(segment)
            for scorer, values in zip(scorers, measured, strict=True):
                values.append(scorer.question.value(weights))
            if resumable:  # one transaction holds the segment's totals and the state that goes with them
                buffer = io.BytesIO()
                torch.save((segment, measured, history.drift, [part.state() for part in parts]), buffer)
                database.execute("DELETE FROM progress")
                database.execute("INSERT INTO progress VALUES (?)", [buffer.getvalue()])
                database.commit()
    return measured


def _warn(answers: list[Attribution]) -> None:
    """Once a call, of the worst."""
    if doubtful := [answer for answer in answers if not answer.residual <= _DOUBTFUL]:
        worst = max(doubtful, key=lambda answer: np.nan_to_num(answer.residual, nan=np.inf))
        others = f", and {len(doubtful) - 1} other answers by over {_DOUBTFUL:.0%}" * (len(doubtful) > 1)
        change = f"{worst.residual:.1%} of its change of {worst.output - worst.base:+.3g}"
        warnings.warn(f"the scores miss {worst.label} by {change}{others}", stacklevel=4)
    if (drift := answers[0].drift or 0) > MAX_DRIFT:
        warnings.warn(
            f"part of the replay drifted by {drift:.0%} from the run, which was trained elsewhere", stacklevel=4
        )
    for answer in [a for a in answers if abs(a.unattributed) > _DOUBTFUL * abs(a.output - a.base)][:1]:
        warnings.warn(f"{answer.unattributed:+.3g} of {answer.label} is no sample's: {answer.causes[0]}", stacklevel=4)


def _first_agent(run: Run) -> Weights:
    file = run.saved_agents().get(0)
    return {} if file is None else read_tensors(file, "agent file", AGENT_FORMAT)[0]


def _share(final: Weights, initial: Weights, first: Weights, last: Weights) -> float:
    if not final.keys() <= initial.keys():
        return float("nan")
    whole, part = (
        torch.cat([(b[k].double() - a[k]).flatten() for k in final]) for a, b in ((initial, final), (first, last))
    )
    return float(part @ whole / (whole @ whole)) if whole.any() else 1.0


def _answers(
    scorer: Scorer,
    bases: torch.Tensor,
    measured: list[torch.Tensor],
    running: Totals,
    history: History,
    experience: Experience | None,
    share: float,
    columns: "pd.DataFrame | None",
) -> Iterator[Attribution]:
    clock = np.asarray if experience is None else experience.env_steps
    unit = "optimiser steps" if experience is None else "environment steps"
    first, last, end = clock(np.array([history.edges[0], history.edges[-1], history.total])).tolist()
    question, covered = scorer.question, (history.edges[0], history.edges[-1])
    first, last = experience.collected(*covered) if experience else (first, last)
    coverage = Coverage(first, last, end, unit, share, covered)
    causes = tuple(
        f"{layer}, in {count:,} of the optimiser steps {a:,} to {b:,}: {CAUSES[cause]}"
        for key, (a, b, count) in scorer.causes.items()
        for cause, layer in [key.split(" ", 1)]
    )
    span_edges = clock(running.steps.start - (-np.arange(running.spans + 1) * len(running.steps) // running.spans))
    measured_at, env = clock(np.array(history.edges)), experience and experience.env
    actions = tuple(action_names(env.actions, env)) if env else ()
    scores = Scores(
        running.database, experience, 0, running.offset, running.keep_samples, fingerprint_of(question), columns
    )
    for query, label in enumerate(question.labels):
        sums = {name: total[query].numpy() for name, total in running.sums.items()}
        output, base, attributed = float(measured[0][query]), float(bases[query]), float(sums["layer"].sum())
        supporting, opposing, attended = (
            _samples(running.ranked(name, query), experience) for name in ("supporting", "opposing", "attended")
        )
        totals: dict[str, dict[str | int, float]] = {
            "layer": {layer.name: float(total) for layer, total in zip(question.layers, sums["layer"], strict=True)}
        }
        if experience is not None:
            totals["action"] = {action: float(total) for action, total in enumerate(sums["action"]) if total}
            totals["advantage"] = dict(zip(("negative", "zero", "positive"), sums["advantage"].tolist(), strict=True))
            totals |= {column: running.extremes(column, query) for column in ("level", "episode")}
        score, attention, records, squares = sums["time"].T
        mean, square = (total / np.maximum(records, 1) for total in (attention, squares))
        moments = (mean, np.sqrt(np.maximum(square - mean**2, 0))) if records.any() else (None, None)
        (count, size), unattributed = sums["samples"][:2].tolist(), float(scorer.unattributed[query])
        own = replace(scores, query=running.offset + query)
        answer = Attribution(
            label=label,
            output=output,
            base=base,
            attributed=attributed,
            residual=abs(output - base - attributed - unattributed) / max(abs(output - base), RESIDUAL_FLOOR),
            cancellation=size / abs(attributed) if attributed else float("nan"),
            shown=sum(abs(sample.score) for sample in supporting + opposing) / size if size else 0.0,
            samples=int(count),
            coverage=coverage,
            drift=history.drift,
            supporting=supporting,
            opposing=opposing,
            attended=attended,
            totals=totals,
            timeline=Timeline(
                span_edges, score, moments[0], moments[1], measured_at, torch.stack(measured[::-1])[:, query].numpy()
            ),
            actions=actions,
            attention_map=running.attention_map(query, actions),
            geometry=geometry_of(question.model),
            unattributed=unattributed,
            causes=causes,
            _scores=own if running.tables else None,
        )
        yield answer if columns is None else described(answer, own.table("sample", facts=False), running.top)


def _samples(ranked: list[tuple[Any, ...]], experience: Experience | None) -> tuple[Sample, ...]:
    if experience is None:
        return tuple(Sample(*row) for row in ranked)
    about = experience.describe(np.array([row[0] for row in ranked], int))
    details = zip(*(about[name].tolist() for name in ("level", "episode_step", "action", "advantage")), strict=True)
    return tuple(Sample(*row, *detail) for row, detail in zip(ranked, details, strict=True))


def _with_frames(
    answers: list[Attribution], frames: dict[int, np.ndarray], experience: Experience | None = None
) -> list[Attribution]:
    shown = {sample: experience.shown(sample, frame) for sample, frame in frames.items()} if experience else frames
    return [
        with_samples(answer, lambda sample: replace(sample, frame=frames.get(sample.id), shown=shown.get(sample.id)))
        for answer in answers
    ]
