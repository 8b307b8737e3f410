"""Which runs are seeds of one training, and what sets each training apart from that of the report's agent."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from bimpala.analyses.subject import Subject
from bimpala.envs.play import first_frames, outputs
from bimpala.envs.task import Task, task_of
from bimpala.errors import InputError, check_range
from bimpala.nn.sites import Network, wrap
from bimpala.run import Run
from bimpala.storage.paths import PathLike
from bimpala.storage.tensors import fingerprint

MAX_RUNS = 32
SEED = "seed_everything"
START = "weights_from"
#: Settings that decide which of a task's levels are played how often.
CHOICE = re.compile(r"data\.(env\.(without_levels|more_of|more_share)|level_replay)(\.|$)")
#: Settings that decide what is logged, how sums round or where a run is stopped, and not what is learnt.
INCIDENTAL = re.compile(
    r"(format|checkpoint_seconds|threads|data\.workers|model\.compile|recorder|tape|held_out|spectra|attention_maps"
    r"|trainer\.(max_\w+|accelerator|logger|enable_\w+|profiler|log_every_n_steps|default_root_dir))(\.|$)"
)


@dataclass(frozen=True, eq=False)
class Trained:
    """An agent and how it came to be.

    Attributes:
        settings: Empty if it has no run folder.
        start: The fingerprint of the weights with which it began, if those were another agent's.
    """

    name: str
    agent: Network
    weights: str
    run: Run | None
    settings: Mapping[str, Any]
    start: str | None

    @property
    def task(self) -> Task | None:
        return task_of(self.agent)

    @property
    def steps(self) -> int:
        return self.agent.origin.steps

    @property
    def planned(self) -> int:
        return int(self.settings.get("total_steps") or self.steps)

    @property
    def unfinished(self) -> bool:
        return self.steps < self.planned

    @property
    def recipe(self) -> dict[str, Any]:
        """The settings that decide what is learnt, but for the seed and the first weights."""
        return {
            key: value
            for key, value in self.settings.items()
            if value is not None and key not in (SEED, START) and not INCIDENTAL.match(key)
        }


@dataclass(frozen=True, eq=False)
class Group:
    """Runs that differ only in their seed.

    Attributes:
        parents: If they were tuned from the report's agent or from its other seeds, the one that each began as.
    """

    members: tuple[Trained, ...]
    parents: tuple[Trained, ...] = ()

    @property
    def first(self) -> Trained:
        return self.members[0]

    @property
    def name(self) -> str:
        others = len(self.members) - 1
        return f"{self.first.name} and {others} more" if others else self.first.name

    def is_control_for(self, other: "Group") -> bool:
        """Whether it was trained like the other in all but the choice of levels, which it left as it was."""
        same_start = set(self.parents) == set(other.parents) if self.parents else self.first.start == other.first.start
        differing = changed(self.first.recipe, other.first.recipe)
        same_length = self.first.steps == other.first.steps
        return same_start and same_length and bool(differing) and all(map(CHOICE.match, differing))


def changed(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """The settings that differ. One that is absent counts as null."""
    return [key for key in {**before, **after} if before.get(key) != after.get(key)]


def read_groups(subject: Subject, folders: Sequence[PathLike], into: nn.Module | None) -> list[Group]:
    """The report's agent with its other seeds, and then each other training, in the order in which it was named."""
    check_range("the number of retrained runs", len(folders), 0, MAX_RUNS)
    agents = [(subject.name, subject.agent, subject.run)]
    agents += [(str(run), wrap(run.agent(into=copy.deepcopy(into))), run) for run in map(Run, folders)]
    finals = {fingerprint(agent.state_dict()) for _, agent, _ in agents}
    everyone = [_trained(name, agent, run, into, finals) for name, agent, run in agents]
    own = everyone[0]
    for place in range(1, len(everyone)):
        _check(everyone[place], everyone[:place], subject)

    seeds = [each for each in everyone if each is own or (_alike(each, own) and each.start == own.start)]
    by_weights = {each.weights: each for each in seeds}
    found: list[list[Trained]] = []
    for each in (each for each in everyone if each not in seeds):
        for members in found:
            both_tuned = each.start in by_weights and members[0].start in by_weights
            if _alike(each, members[0]) and (both_tuned or each.start == members[0].start):
                members.append(each)
                break
        else:
            found.append([each])
    others = [
        Group(tuple(members), tuple(by_weights[each.start] for each in members if each.start in by_weights))
        for members in found
    ]
    return [Group(tuple(seeds)), *others]


def _alike(one: Trained, other: Trained) -> bool:
    return one.recipe == other.recipe and one.steps == other.steps


def _trained(name: str, agent: Network, run: Run | None, into: nn.Module | None, finals: set[str]) -> Trained:
    """A run that went on from another in Python does not say so, but its first weights are among the `finals`."""
    settings = run.settings if run and run.config_file.exists() else {}
    weights = fingerprint(agent.state_dict())
    start = None
    if run and 0 in run.saved_agents():
        first = fingerprint(wrap(run.agent(0, into=copy.deepcopy(into))).state_dict())
        start = first if settings.get(START) or first in finals - {weights} else None
    return Trained(name, agent, weights, run, settings, start)


def _check(other: Trained, earlier: Sequence[Trained], subject: Subject) -> None:
    if twin := next((each for each in earlier if each.weights == other.weights), None):
        raise InputError(f"{other.name} has the same weights as {twin.name}, so it is no retraining")
    for each in earlier:
        if _alike(each, other) and (each.start, each.settings.get(SEED)) == (other.start, other.settings.get(SEED)):
            raise InputError(f"{other.name} has the seed and the settings of {each.name}, so it is no other seed")
    if "data.num_envs" not in other.settings:
        raise InputError(f"{other.name} has no config.yaml of PPO, so how it was trained is not known")
    if subject.training and other.task and not other.task.same_game(subject.training):
        raise InputError(f"{other.name} was trained in another game than {subject.name}")
    subject.env.check_in_view(other.agent)
    if outputs(other.agent, first_frames(subject.env, [0]))[0].shape[1] != subject.env.actions:
        raise InputError(f"{other.name} does not have the {subject.env.actions} actions of {subject.name}")
