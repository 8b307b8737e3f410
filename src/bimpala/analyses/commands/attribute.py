"""The command `attribute`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bimpala import dual
from bimpala.analyses import asking
from bimpala.analyses.analysis import Analysis
from bimpala.analyses.answers import DRAWN_QUERIES, Attributions
from bimpala.analyses.asking import Asked, Reading
from bimpala.analyses.behaviours import Testing, reach_of
from bimpala.analyses.subject import Device, Subject
from bimpala.dual.answering import fingerprint_of
from bimpala.dual.attribution import MOST_STEPS_DESCRIBED
from bimpala.dual.histories import open_replay
from bimpala.dual.kinds import Facts, with_facts
from bimpala.dual.results import Carrier
from bimpala.dual.tables import ROWS, check_facts, check_table_path, write_table
from bimpala.dual.terms import term_credits
from bimpala.eigen.layers import last_gate
from bimpala.eigen.logit_terms import LogitTerms
from bimpala.envs.level_files import read_table
from bimpala.errors import InputError, check_range, choice, instance, integer
from bimpala.ppo import PPO
from bimpala.run import Run
from bimpala.storage.files import check_new
from bimpala.storage.paths import PathLike, as_path

_USUAL_SHARE = 0.005  # of the samples, for --verify
_CARRIERS = 4


def attribute(
    run: PathLike,
    *,
    site: str | None = None,
    level: int | Sequence[int] | None = None,
    step: int | Sequence[int] | None = None,
    seed: int = 0,
    image: PathLike | Sequence[PathLike] | None = None,
    action: str | int | None = None,
    versus: str | int | None = None,
    channel: int | None = None,
    direction: PathLike | None = None,
    eigenvalue: int | Sequence[int] | None = None,
    centred: bool = False,
    behaviour: Any = None,
    levels: int | None = None,
    kind: str | None = None,
    failed: bool = False,
    visited: bool = False,
    max_steps: int | None = None,
    facts: Facts | PathLike | None = None,
    by: str | None = None,
    table: PathLike | None = None,
    replay: bool | None = None,
    steps: tuple[int, int] | None = None,
    verify: float | bool | None = None,
    credit: bool = False,
    top: int = 10,
    details: bool = False,
    module: PPO | str | None = None,
    device: Device = None,
    out: PathLike | None = None,
    **options: Any,
) -> Analysis[Attributions]:
    """Trace a behaviour, a decision, a layer's output or an eigenvalue to the training samples behind it.

    Args:
        run: A run folder that has a history.
        site: A layer with weights, or network for all of them. By default logits; fc for an eigenvalue, and network
            for a behaviour.
        level: The levels to play, by default the first held-out one; or those of which to ask a behaviour.
        step: The steps of each episode to ask about. By default 0.
        seed: For sampling the actions, and for the random sets of --verify.
        image: Saved frames to ask about, in place of levels.
        action: The action whose logit is asked about, by name or number; or value. By default the likeliest.
        versus: Another action, whose logit is subtracted.
        channel: Ask about this output of the site, in place of an action.
        direction: Ask about the site's output along the vector in this file, in place of an action.
        eigenvalue: Ask about these eigenvalues of the action, channel or direction. 0 is the largest in size.
        centred: For an action's eigenvalue, subtract the mean of all actions' directions.
        behaviour: Ask about this: return; in the maze, shortest_path or corner; or your own package.Class or
            package.function.
        levels: How many held-out levels a behaviour is asked of. With --kind or --failed, by default 256.
        kind: Ask a behaviour of held-out levels that meet a condition, such as "cheese_in_corner == False".
        failed: Ask a behaviour of just those of the levels that the agent fails.
        visited: Take your measure over the frames that the agent visits, and not over first frames.
        max_steps: The steps that each level is allowed where a behaviour plays. By default, as in `evaluate`.
        facts: Your own facts about levels, for kinds: a file of a table with a `level` column. In Python also a
            DataFrame, or a function from a list of levels to a dict of columns.
        by: The rows of --table: level (the default), episode, sample or time. With sample, kinds of step are searched
            for, as they are by default for a behaviour.
        table: Write all the scores to this new .csv or .parquet file.
        replay: Train again from the tape, which reaches every layer and step, in place of reading the records. By
            default, only for a behaviour of the whole network, or if the records lack the early steps.
        steps: Replay only from the first of these environment steps to the second.
        verify: Also train again without this share of the samples, those of highest score. Without a number, 0.005.
        credit: Split the change among the rewards, the critic and the other terms of the loss, by a replay. A behaviour
            that is replayed gets this anyway.
        top: How many samples or levels to keep at each end, for --details, the figures and the JSON.
        details: Print all that was found, and not only the answer.
        module: For a subclass of PPO that adds to the loss: its `package.Class`, or in Python an instance.
        device: Where to score. By default the CPU, and for a replay the kind of device that trained the run.
        out: A folder for the result. By default, a new one under the run's analyses.
        options: How to load the agent: `at`, `game`, `mode`, `env` and `into`, as for `Subject.open`.
    """
    run = _with_an_agent(run)
    subject = Subject.open(run, **options)
    reading = Reading(action, versus, channel, direction)
    testing = Testing(_several(level), levels, kind, failed, visited, max_steps, seed)
    frames: dict[str, Any] = {"level": testing.level, "step": _several(step), "image": _several(image)}
    indices = _several(eigenvalue)
    settings = asdict(reading) | asdict(testing) | frames | {"eigenvalue": indices, "centred": centred}
    job = _Job(
        run=run,
        subject=subject,
        scoring={
            "steps": steps and tuple(steps),
            "device": device,
            "env": subject.given_env,
            "module": instance(module),
        },
        replay=replay,
        credit=credit,
        details=details,
        top=integer("top", top, 1, 1000),
        facts=read_table(facts) if isinstance(facts, str | os.PathLike) else facts,
        table=table,
        by=_rows_of(table, by),
        share=_share_to_drop(verify),
        seed=seed,
    )
    if behaviour is not None:
        _refuse(settings, [*asdict(reading), "step", "image", "eigenvalue", "centred"], "does not go with --behaviour")
        return job.answer(asking.about_behaviour(subject, site, behaviour, testing), settings, out)

    _refuse(settings, ["levels", "kind", "failed", "visited", "max_steps"], "goes only with --behaviour")
    if indices is not None:
        _refuse(settings, list(frames), "does not go with --eigenvalue, which takes no frame")
        return job.answer(asking.about_eigenvalues(subject, site, reading, indices, centred), settings, out)

    _refuse(settings, ["centred"], "goes only with --eigenvalue; to compare actions, use --versus")
    if frames["image"] is not None:
        _refuse(settings, ["level", "step"], "does not go with --image")
        return job.answer(asking.about_images(subject, site, reading, frames["image"]), settings, out)
    return job.answer(asking.about_play(subject, site, reading, testing.level, frames["step"], seed), settings, out)


@dataclass(frozen=True)
class _Job:
    """All that the command does with a question. `scoring` has what `dual.attribute` and `dual.verify` both take."""

    run: Run
    subject: Subject
    scoring: dict[str, Any]
    replay: bool | None
    credit: bool
    details: bool
    top: int
    facts: Facts | None
    table: PathLike | None
    by: str
    share: float | None
    seed: int

    def answer(self, asked: Asked, settings: Mapping[str, Any], out: PathLike | None) -> Analysis[Attributions]:
        """Refuse whatever would fail after the long work, do that, and save."""
        words = ["attribute", asked.site, asked.question.labels[0], asked.places[0]]
        destination = self.subject.destination(words, {**settings, **self._settings(asked)}, out)
        env = self.subject.given_env
        if self.facts is not None:
            check_facts(self.facts, self.run, env)
        if self.share is not None:
            open_replay(self.run, [asked.question], env, self.scoring["device"], self.scoring["module"])

        result = self._attributed(asked, out)
        if self.table is not None:
            write_table(self._all_scores(result), self.table)
        if asked.behaviour is not None:
            result = self._with_behaviour(result, asked)
        try:
            result = self._verified(result, asked)
        finally:  # training again takes long, and the answer is kept if that is interrupted
            saved = destination.save(result)
        return saved

    def _settings(self, asked: Asked) -> dict[str, Any]:
        facts = getattr(self.facts, "__qualname__", None)
        if isinstance(self.facts, pd.DataFrame):
            facts = f"{', '.join(map(str, self.facts))} ({pd.util.hash_pandas_object(self.facts).sum():x})"
        return {
            "site": asked.site,
            "behaviour": asked.behaviour_name,
            "question": fingerprint_of(asked.question),
            "facts": facts,
            "replay": self.replay,
            "credit": self.credit,
            "kinds_of_step": self.by == "sample",
            "steps": self.scoring["steps"],
            "listed": self.top,
            "verify": self.share,
        }

    def _attributed(self, asked: Asked, out: PathLike | None) -> Attributions:
        wants_tables = self.table is not None or self.share is not None or self.facts is not None or self.by == "sample"
        tables = wants_tables or len(asked.places) <= DRAWN_QUERIES
        answers = dual.attribute(
            self.run,
            asked.question,
            top=self.top,
            replay=self.replay,
            credit=self.credit or None,
            tables=tables,
            progress_in=out,
            **self.scoring,
        )
        queries = []
        for number, (answer, place, shown) in enumerate(zip(answers, asked.places, asked.shown, strict=True)):
            if tables and number < DRAWN_QUERIES:
                answer = self._with_kinds(answer, is_behaviour=asked.behaviour is not None)
            queries.append(replace(answer, query=place, query_frame=shown))
        table_file = None if self.table is None else os.fspath(self.table)
        return Attributions(
            tuple(queries), asked.site, self.top, table_file=table_file, by=self.by, details=self.details
        )

    def _with_kinds(self, answer: dual.Attribution, is_behaviour: bool) -> dual.Attribution:
        answer = replace(answer, saved_kinds=answer.found_kinds(self.facts))
        if self.by != "sample" and not (is_behaviour and answer.samples <= MOST_STEPS_DESCRIBED):
            return answer
        terms = None
        if answer.sources:
            steps = answer.table("sample")
            terms = {name.removeprefix("credit_"): float(column.sum()) for name, column in term_credits(steps).items()}
        return replace(answer, step_kinds=answer.found_kinds(self.facts, by="sample"), terms=terms or None)

    def _all_scores(self, result: Attributions) -> pd.DataFrame:
        """For several queries, it has a column that names them."""
        facts = None if self.by == "time" else self.facts
        tables = [with_facts(answer.table(self.by), facts) for answer in result]
        if len(tables) == 1:
            return tables[0]
        return pd.concat(tables, keys=[answer.title for answer in result], names=["query"]).reset_index("query")

    def _with_behaviour(self, result: Attributions, asked: Asked) -> Attributions:
        assert asked.behaviour is not None
        (answer,) = result
        agent = self.subject.agent
        to_the_end = answer.coverage.last >= answer.coverage.total  # or `output` is an earlier agent's
        if to_the_end and last_gate(agent):
            terms = LogitTerms(agent, asked.behaviour)
            carriers = [Carrier(*term, without=terms.without([term])) for term in terms.ranked()[:_CARRIERS]]
            answer = replace(answer, eigenvectors=tuple(carriers))
        return replace(
            result,
            queries=(answer,),
            behaviour=asked.behaviour_name,
            tested=asked.tested,
            reach=reach_of(asked.behaviour, self.run, agent),
            env=self.subject.env,
        )

    def _verified(self, result: Attributions, asked: Asked) -> Attributions:
        if self.share is None:
            return result
        checks = dual.verify(
            self.run, asked.question, answers=result.queries, share=self.share, seed=self.seed, **self.scoring
        )
        queries = [replace(answer, verification=check) for answer, check in zip(result, checks, strict=True)]
        return replace(result, queries=tuple(queries))


def _with_an_agent(folder: PathLike) -> Run:
    if not as_path(folder).is_dir():
        raise InputError(f"{folder} is not a run folder; only a run has a history (the bundled agents have none)")
    run = Run(folder)
    if not run.agent_file.exists():
        raise InputError(f"{run} holds no agent; for another model, use bimpala.dual.layer_output in Python")
    return run


def _several(given: Any) -> list[Any] | None:
    return None if given is None else np.atleast_1d(given).tolist()


def _refuse(settings: Mapping[str, Any], names: Sequence[str], reason: str) -> None:
    for name in names:
        if settings[name] is not None and settings[name] is not False:
            raise InputError(f"--{name} {reason}")


def _rows_of(table: PathLike | None, by: str | None) -> str:
    """Also refuse a table that could not be written."""
    if table is not None:
        check_table_path(table)
        check_new(as_path(table), "--table")
    rows = choice("kind of row", by or "level", [*ROWS, "time"])
    if table is None and by is not None and rows != "sample":
        raise InputError(f"--by {rows} goes only with --table")
    return rows


def _share_to_drop(verify: float | bool | None) -> float | None:
    if verify is None or verify is False:
        return None
    share = _USUAL_SHARE if verify is True else verify
    check_range("the share to drop", share, 1e-9, 0.5)
    return share
