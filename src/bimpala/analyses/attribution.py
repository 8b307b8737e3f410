"""The command `attribute`."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import UInt8
from torch import nn

from bimpala import dual
from bimpala.analyses.behaviours import find_behaviour
from bimpala.analyses.frames import played_frames, read_image
from bimpala.analyses.results import DRAWN_QUERIES, Analysis, save
from bimpala.analyses.subject import Device, Subject
from bimpala.dual.core.layers import find
from bimpala.dual.core.questions import MAX_QUERIES
from bimpala.dual.tables import ROWS, check_table_path, write_table
from bimpala.eigen.directions import read_direction
from bimpala.eigen.layers import last_gate
from bimpala.eigen.logit_terms import LogitTerms
from bimpala.envs.base import HELD_OUT, Environment
from bimpala.errors import InputError, check_range, choice, integer
from bimpala.files import checksum, plain
from bimpala.nn.sites import part
from bimpala.paths import PathLike, as_path
from bimpala.ppo import PPO
from bimpala.run import Run
from bimpala.viz.attribution import plot_samples, plot_timeline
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
    by: str = "level",
    table: PathLike | None = None,
    replay: bool | None = None,
    steps: tuple[int, int] | None = None,
    verify: float | None = None,
    top: int = 10,
    at: int | None = None,
    game: str | None = None,
    env: Environment | None = None,
    into: nn.Module | None = None,
    module: PPO | None = None,
    device: Device = None,
    out: PathLike | None = None,
) -> Analysis:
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
    subject = Subject.open(run, None, into, game, env, at)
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
    if behaviour is not None:
        for name in (name for name in asked.keys() - {"site", "seed", "centred"} if asked[name] is not None):
            raise InputError(f"a behaviour has its own frames and measure, so it does not go with --{name}")
        name, found = find_behaviour(behaviour, subject.env)
        asked["behaviour"], places, frames = behaviour if isinstance(behaviour, str) else name, [""], None
        question = dual.behaviour(subject.agent, found.frames, found.measure, site=site, label=f"the behaviour {name}")
    else:
        places, frames = ([""] * len(asked["eigenvalue"]), None) if asked["eigenvalue"] else _frames(subject, asked)
        question = _question(subject.agent, frames, asked)
    keep = run.analyses if out is None else as_path(out)
    keep.mkdir(parents=True, exist_ok=True)  # a bad path should not wait for the end of a replay
    options: dict = {"steps": steps and tuple(steps), "device": device, "env": env, "module": module}
    answers = dual.attribute(
        run, question, top=top, replay=replay, progress_in=keep, tables=bool(table or verify or behaviour), **options
    )
    if table is not None:
        write_table(_stacked(answers, places, by), table)

    replay, queries = answers[0].drift is not None, [_data(*each) for each in zip(answers, places, strict=True)]
    to_the_end = answers[0].coverage.last >= answers[0].coverage.total  # or `output` is an earlier agent's
    if behaviour is not None and to_the_end and last_gate(subject.agent):
        terms = LogitTerms(subject.agent, found)
        queries[0]["eigenvectors"] = [
            {"action": term[0], "index": term[1], "without": terms.without([term])}
            for term in terms.ranked()[:_CARRIERS]
        ]
    settings = plain(asked | {"replay": replay, "steps": steps, "top": top, "verify": verify, "at": at})
    about = {"settings": settings, "weights": subject.weights, "run": run.path, "by": by, "table": table}
    about["environment"] = subject.task
    # The folder is named after everything that decides the answer, so that another question never replaces it.
    identity = json.dumps([settings, subject.weights, [checksum(x) for x in question.identity()]])
    name = subject.folder(None, "attribute", site, answers[0].label, places[0]).name
    folder = keep if out is not None else keep / f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:6]}"
    figures: dict = {}
    for i, answer in enumerate(answers[:DRAWN_QUERIES]):
        suffix, frame = f"-{i}" if len(answers) > 1 else "", None if frames is None else frames[i]
        figures |= {f"frames{suffix}": partial(plot_samples, answer, frame)}
        figures |= {f"timeline{suffix}": partial(plot_timeline, answer)}
    if behaviour is not None and "level" in answers[0].totals:
        figures["levels"] = partial(plot_levels, answers[0], subject.env)
        subject.reserve(folder)
    if verify is not None:
        save("attribute", folder, queries[0] | {"queries": queries} | about, answers)  # training again takes long
        checks = dual.verify(run, question, share=verify, seed=seed, answers=answers, **options)
        queries = [query | {"verification": check} for query, check in zip(queries, checks, strict=True)]
    return save("attribute", folder, queries[0] | {"queries": queries} | about, answers, figures)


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
    if asked["versus"] is not None and (frames is None or given not in ([], ["action"])):
        raise InputError("--versus goes only with an action's logit")
    if frames is None:
        if not given or asked["level"] or asked["step"] or asked["image"]:
            raise InputError("--eigenvalue takes no frame, but one of --action, --value, --channel and --direction")
        direction = str(asked["action"]) if given == ["action"] else asked[given[0]]
        return dual.eigenvalue(agent, site, direction, index=asked["eigenvalue"], centred=asked["centred"])
    if asked["centred"]:
        raise InputError("--centred goes only with --eigenvalue; to compare actions, use --versus")
    if given in ([], ["action"]):
        return dual.decision(agent, frames, site=site, action=asked["action"], versus=asked["versus"])
    along = read_direction(asked["direction"]) if asked["direction"] else asked["channel"]
    return dual.layer_output(agent, find(agent, part(agent, site)).layer.name, frames, along)


def _stacked(answers: list[dual.Attribution], places: list[str], by: str) -> Any:
    """One table. For several queries, it has a column that names them."""
    import pandas as pd

    tables = [answer.table(by) for answer in answers]
    names = [f"{answer.label} {place}".strip() for answer, place in zip(answers, places, strict=True)]
    return tables[0] if len(tables) == 1 else pd.concat(tables, keys=names, names=["query"]).reset_index("query")


def _data(answer: dual.Attribution, place: str) -> dict[str, Any]:
    data = {field.name: getattr(answer, field.name) for field in fields(answer)}
    del data["_scores"], data["attention_map"]
    for name in ("supporting", "opposing", "attended"):
        data[name] = [{key: value for key, value in vars(sample).items() if key != "frame"} for sample in data[name]]
    data["top"] = data.pop("supporting")
    return data | {"query": place, "verification": None}
