"""The command `attribute`."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt8
from torch import nn

from bimpala import dual
from bimpala.analyses.answers import DRAWN_QUERIES, Attributed, Carrier, Query, Settings
from bimpala.analyses.behaviours import ask_behaviour, reach_of
from bimpala.analyses.cure import LEVEL_FILES, cures, read_facts
from bimpala.analyses.frames import played_frames, read_image, shown_frames
from bimpala.analyses.numbers import to_data
from bimpala.analyses.old_commands import Command
from bimpala.analyses.options import Option, whole
from bimpala.analyses.outputs import Outputs
from bimpala.analyses.results import Analysis, reserve, save
from bimpala.analyses.subject import Device, Subject
from bimpala.dual.core.layers import find
from bimpala.dual.core.questions import MAX_QUERIES
from bimpala.dual.kinds import Facts, with_facts
from bimpala.dual.tables import ROWS, check_table_path, write_table
from bimpala.eigen.directions import read_direction
from bimpala.eigen.layers import last_gate
from bimpala.eigen.logit_terms import LogitTerms
from bimpala.envs.base import HELD_OUT, Environment
from bimpala.envs.pictures import is_image
from bimpala.errors import InputError, check_range, choice, integer
from bimpala.nn.sites import part
from bimpala.ppo import PPO
from bimpala.run import Run
from bimpala.storage.paths import PathLike, as_path
from bimpala.storage.plain import plain
from bimpala.storage.tensors import checksum
from bimpala.viz.attribution import plot_samples, plot_timeline
from bimpala.viz.kinds import plot_kinds
from bimpala.viz.levels import plot_levels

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
    facts: "Facts | PathLike | None" = None,
    by: str = "level",
    table: PathLike | None = None,
    replay: bool | None = None,
    steps: tuple[int, int] | None = None,
    verify: float | None = None,
    top: int = 10,
    at: int | None = None,
    game: str | None = None,
    mode: str | None = None,
    env: Environment | None = None,
    into: nn.Module | None = None,
    module: PPO | None = None,
    device: Device = None,
    out: PathLike | None = None,
) -> Analysis[Attributed]:
    """Trace a behaviour, a decision, a layer's output or an eigenvalue to the training samples behind it.

    The `result` is a list of `dual.Attribution`, one for each query.
    """
    if not as_path(run).is_dir():
        raise InputError(f"{run} is not a run folder; only a run has a history (the bundled agents have none)")
    run, top = Run(run), integer("top", top, 1, 1000)
    if verify is not None:
        check_range("the share to drop", verify, 1e-9, 0.5)
    if not run.agent_file.exists():
        raise InputError(f"{run} holds no agent; for another model, use bimpala.dual.layer_output in Python")
    subject = Subject.open(run, into=into, game=game, env=env, at=at, mode=mode)
    by = choice("kind of row", by, ROWS)
    if table is not None:
        check_table_path(table)
    site = (
        site
        or ("network" if behaviour else None)
        or ("fc" if eigenvalue is not None else "value" if str(action).lower() == "value" else "logits")
    )
    asked: dict[str, Any] = {
        "site": site,
        "seed": seed,
        "action": action,
        "versus": versus,
        "channel": channel,
        "centred": centred,
    }
    asked |= {"direction": direction and as_path(direction)}
    several: dict[str, Any] = {"level": level, "step": step, "image": image, "eigenvalue": eigenvalue}
    asked |= {name: None if given is None else np.atleast_1d(given).tolist() for name, given in several.items()}
    testing = {"levels": levels, "kind": kind, "failed": failed or None, "visited": visited or None}
    testing |= {"max_steps": max_steps}
    own_facts = read_facts(facts)
    tested = None
    if behaviour is not None:
        shared = ("site", "seed", "centred", "level")
        if given := [name for name in asked if name not in shared and asked[name] is not None]:
            raise InputError(f"a behaviour has its own frames and measure, so it does not go with --{given[0]}")
        name, found, tested = ask_behaviour(behaviour, subject, level=level, seed=seed, **testing)  # type: ignore[arg-type]
        asked |= testing
        asked["behaviour"], places, frames = behaviour if isinstance(behaviour, str) else name, [""], None
        question = dual.behaviour(subject.agent, found.frames, found.measure, site=site, label=f"the behaviour {name}")
    else:
        if given := [name for name, value in testing.items() if value is not None]:
            raise InputError(f"--{given[0]} goes only with --behaviour")
        places, frames = ([""] * len(asked["eigenvalue"]), None) if asked["eigenvalue"] else _frames(subject, asked)
        question = _question(subject.agent, frames, asked)
    inputs = [as_path(file) for file in [*(asked["image"] or ()), direction] if file is not None]
    if isinstance(facts, str | os.PathLike):
        asked["facts"] = as_path(facts)
        inputs.append(as_path(facts))
    suffixes = [""] if len(places) == 1 else [f"-{i}" for i in range(len(places))]
    pictures = [f"{name}{suffix}" for suffix in suffixes[:DRAWN_QUERIES] for name in ("frames", "timeline", "kinds")]
    pictures += ["levels"] if behaviour is not None else []

    def settings_if(replayed: bool) -> Settings:
        return Settings(**plain(asked), replay=replayed, steps=steps, top=top, verify=verify, at=at)

    def folder_if(replayed: bool) -> Path:
        """It is named after everything that decides the answer, so that another question never replaces it."""
        if out is not None:
            return as_path(out)
        asking = [to_data(settings_if(replayed)), subject.weights, [checksum(x) for x in question.identity()]]
        name = subject.folder(None, "attribute", site, question.labels[0], places[0]).name
        return run.analyses / f"{name}-{hashlib.sha256(json.dumps(asking).encode()).hexdigest()[:6]}"

    for replayed in (False, True) if replay is None else (replay,):  # the history may decide which it is
        reserve(Attributed, folder_if(replayed), pictures=pictures, files=LEVEL_FILES.values(), inputs=inputs)
    if table is not None:
        beside = Outputs(as_path(table).parent, "attribute --table", "--table", inputs)
        beside.check([as_path(table).name])
    keep = run.analyses if out is None else as_path(out)
    keep.mkdir(parents=True, exist_ok=True)
    options: dict = {"steps": steps and tuple(steps), "device": device, "env": env, "module": module}
    tables = bool(table or verify or facts is not None or len(places) <= DRAWN_QUERIES)
    answers = dual.attribute(run, question, top=top, replay=replay, progress_in=keep, tables=tables, **options)
    if table is not None:
        beside.write(as_path(table).name, partial(write_table, _stacked(answers, places, by, own_facts)))

    queries = [Query.of(answer, place) for answer, place in zip(answers, places, strict=True)]
    for i, answer in enumerate(answers[:DRAWN_QUERIES] if tables else ()):
        queries[i] = replace(queries[i], kinds=answer.found_kinds(own_facts))
    to_the_end = answers[0].coverage.last >= answers[0].coverage.total  # or `output` is an earlier agent's
    if behaviour is not None and to_the_end and last_gate(subject.agent):
        terms = LogitTerms(subject.agent, found)
        carriers = [Carrier(*term, without=terms.without([term])) for term in terms.ranked()[:_CARRIERS]]
        queries[0] = replace(queries[0], eigenvectors=carriers)
    figures: dict = {}
    shown: Any = frames
    if frames is not None and not is_image(frames[0]):
        shown = shown_frames(subject.agent, asked["level"] or [HELD_OUT], asked["step"] or [0], seed, subject.env)
    for i, answer in enumerate(answers[:DRAWN_QUERIES]):
        figures[f"frames{suffixes[i]}"] = partial(plot_samples, answer, None if shown is None else shown[i])
        figures[f"timeline{suffixes[i]}"] = partial(plot_timeline, answer)
        if kinds := queries[i].kinds:
            figures[f"kinds{suffixes[i]}"] = partial(plot_kinds, kinds, queries[i].title)
    if behaviour is not None and "level" in answers[0].totals:
        figures["levels"] = partial(plot_levels, answers[0], subject.env)

    replayed = answers[0].drift is not None
    commands = reach = None
    files: dict = {}
    if behaviour is not None:
        reach = reach_of(found, run, subject, into)
        if kinds := queries[0].kinds:
            commands, files = cures(found, kinds, run, subject.env, folder_if(replayed))

    def numbers() -> Attributed:
        return Attributed(
            **vars(queries[0]),
            queries=queries,
            settings=settings_if(replayed),
            weights=subject.weights,
            run=str(run.path),
            by=by,
            table_file=None if table is None else os.fspath(table),
            environment=subject.task,
            tested=tested,
            reach=reach,
            cures=commands,
        )

    reserving = subject.reserve if behaviour is not None else reserve  # the report looks only for behaviours
    outputs = reserving(Attributed, folder_if(replayed), pictures=pictures, inputs=inputs)
    if verify is not None:
        save(numbers(), outputs, answers, files=files)  # training again takes long
        checks = dual.verify(run, question, share=verify, seed=seed, answers=answers, **options)
        queries = [replace(query, verification=check) for query, check in zip(queries, checks, strict=True)]
    return save(numbers(), outputs, answers, figures, files)


def _frames(subject: Subject, asked: dict[str, Any]) -> tuple[list[str], UInt8[np.ndarray, "query 64 64 3"]]:
    """Each query's frame, and words for where it is from."""
    if asked["image"]:
        if asked["level"] or asked["step"]:
            raise InputError("give either --image, or --level and --step")
        check_range("the number of images", len(asked["image"]), 1, MAX_QUERIES)
        files = [as_path(file) for file in asked["image"]]
        return [f"in {file.name}" for file in files], np.stack([read_image(file) for file in files])
    levels, steps = asked["level"] or [HELD_OUT], asked["step"] or [0]
    check_range("levels × steps", len(levels) * len(steps), 1, MAX_QUERIES)
    frames = played_frames(subject.agent, levels, steps, asked["seed"], subject.env)
    return [f"at level {level}, step {step}" for level in levels for step in steps], frames


def _question(agent: Any, frames: np.ndarray | None, asked: dict[str, Any]) -> dual.Question:
    site, given = asked["site"], [name for name in ("action", "channel", "direction") if asked[name] is not None]
    if len(given) > 1:
        raise InputError(f"give either --{given[0]} or --{given[1]}")
    if asked["versus"] is not None and given not in ([], ["action"]):
        raise InputError("--versus goes only with an action's logit")
    if frames is None:
        if not given or asked["level"] or asked["step"] or asked["image"]:
            raise InputError("--eigenvalue takes no frame, but one of --action, --value, --channel and --direction")
        direction = str(asked["action"]) if given == ["action"] else asked[given[0]]
        options = {"index": asked["eigenvalue"], "centred": asked["centred"], "versus": asked["versus"]}
        return dual.eigenvalue(agent, site, direction, **options)
    if asked["centred"]:
        raise InputError("--centred goes only with --eigenvalue; to compare actions, use --versus")
    if given in ([], ["action"]):
        return dual.decision(agent, frames, site=site, action=asked["action"], versus=asked["versus"])
    along = read_direction(asked["direction"]) if asked["direction"] else asked["channel"]
    return dual.layer_output(agent, find(agent, part(agent, site)).layer.name, frames, along)


def _stacked(answers: list[dual.Attribution], places: list[str], by: str, facts: "Facts | None") -> Any:
    """One table. For several queries, it has a column that names them."""
    import pandas as pd

    tables = [with_facts(answer.table(by), facts) for answer in answers]
    names = [f"{answer.label} {place}".strip() for answer, place in zip(answers, places, strict=True)]
    return tables[0] if len(tables) == 1 else pd.concat(tables, keys=names, names=["query"]).reset_index("query")


COMMAND = Command(
    attribute,
    Attributed,
    {
        "--site": Option(
            "a layer with weights, or network for all of them (default: logits; for a behaviour, network)"
        ),
        "--level": Option("levels to play (default: 1000000), or to ask a behaviour of", whole, nargs="+"),
        "--levels": Option("how many held-out levels a behaviour is asked of (default: 256)", whole),
        "--failed": Option("ask a behaviour of just those of the levels that the agent fails", const=True),
        "--max_steps": Option("steps allowed where a behaviour plays (default: as in the run's own tests)", whole),
        "--facts": Option("facts of your own for kinds: a table with a `level` column", metavar="FILE"),
        "--step": Option("episode steps to play each for (default: 0)", whole, nargs="+"),
        "--image": Option("saved frames, instead of levels", nargs="+"),
        "--eigenvalue": Option("of that action, channel or direction; 0 is the top", whole, nargs="+", metavar="I"),
        "--no_replay": Option("read the records, even if they lack the early steps", dest="replay", const=False),
        "--steps": Option("replay only these environment steps", whole, nargs=2, metavar=("FROM", "TO")),
        "--verify": Option("train again without the top samples", float, nargs="?", const=0.005, metavar="SHARE"),
        "--top": Option("samples to list at each end", whole),
        "--by": Option("the rows of --table: level, episode or sample"),
        "--table": Option("write all the scores to this .csv or .parquet file", metavar="FILE"),
    },
)
