"""How well an agent plays: means over levels, with 95% intervals."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from typing_extensions import Self

from bimpala import viz
from bimpala.display import Parts, Table, estimate
from bimpala.display.words import counted
from bimpala.envs.base import Environment
from bimpala.envs.origins import environment_of
from bimpala.envs.play import Episode, Policy, play
from bimpala.envs.testing import TestLevels, choose_levels, named, step_limit
from bimpala.results import UNSAVED, Estimate, Figures, Result, intervals

if TYPE_CHECKING:
    from pandas import DataFrame

_MEASURES = ("mean_return", "solved", "mean_steps", "behaviour")


@dataclass(frozen=True)
class SizeShare:
    """The share solved of some mazes of one size. `held_out` is None if they were not sorted by that."""

    size: int
    held_out: bool | None
    levels: int
    solved: Estimate


@dataclass(frozen=True, kw_only=True)
class Evaluation(Result):
    """Means over levels, with 95% intervals. An unsolved level counts with all the steps that it was given.

    In the JSON, each measure's key holds its mean, and `intervals` holds the two ends.

    Attributes:
        solved: None if the task has no meaning for that. `solved_means` gives its meaning in words.
        title: The task and the levels, in words.
        levels: How many were played.
        max_steps: The steps that each was allowed.
        stopped: How many episodes reached that limit before their end.
        outcomes: For each level, its return, whether it was solved, and its steps. The JSON calls them `episodes`.
        by_size: In the maze, each size apart, and also mazes that training met, which the means leave out.
        behaviour: A further measure of the agent, if one was asked for, which is called `behaviour_name`.
        random: How random actions play the same levels, if they did.
        episodes: With every action and reward. A loaded evaluation has none.
    """

    COMMAND = "evaluate"

    mean_return: Estimate
    solved: Estimate | None
    mean_steps: Estimate
    title: str = ""
    levels: int
    max_steps: int | None = None
    stopped: int = 0
    outcomes: tuple[dict[str, Any], ...] = field(default=(), repr=False)
    solved_means: str | None = None
    by_size: tuple[SizeShare, ...] = field(default=(), repr=False)
    behaviour: Estimate | None = None
    behaviour_name: str | None = None
    random: "Evaluation | None" = None
    episodes: tuple[Episode, ...] = field(default=(), repr=False, compare=False, metadata=UNSAVED)

    @classmethod
    def of(cls, episodes: Sequence[Episode], max_steps: int | None, env: Environment, title: str = "") -> Self:
        """No interval reaches past what the step limit and the environment allow."""
        returns = [float(episode.rewards.sum()) for episode in episodes]
        steps = [len(episode.actions) for episode in episodes]
        outcomes = [
            {"level": episode.level, "return": earned, "solved": episode.solved, "steps": length}
            for episode, earned, length in zip(episodes, returns, steps, strict=True)
        ]
        return cls(
            mean_return=intervals.mean(returns, env.return_limits),
            solved=intervals.share([bool(episode.solved) for episode in episodes]) if env.solved_means else None,
            solved_means=env.solved_means,
            mean_steps=intervals.mean(steps, (1, min(max_steps or env.timeout, env.timeout))),
            title=title or counted(len(episodes), "level"),
            levels=len(episodes),
            max_steps=max_steps,
            stopped=sum(episode.stopped for episode in episodes),
            outcomes=tuple(outcomes),
            episodes=tuple(episodes),
        )

    @property
    def failed(self) -> list[int]:
        """The levels that it did not solve."""
        return [outcome["level"] for outcome in self.outcomes if outcome["solved"] is False]

    def estimates(self) -> dict[str, Estimate]:
        """Each measure, by its name."""
        found = {"mean_return": self.mean_return, "solved": self.solved, "mean_steps": self.mean_steps}
        found[f"behaviour {self.behaviour_name}"] = self.behaviour
        return {name: each for name, each in found.items() if each is not None}

    def summary(self) -> Parts:
        players = self._players()
        rows = [(name, *(estimate(each[name], ".3f") for each in players.values())) for name in self.estimates()]
        yield Table(self.title, ("mean [95% interval]", *players), rows)
        if self.solved_means:
            yield f"A level counts as solved if {self.solved_means}."
        if self.stopped:
            yield f"{self.stopped:,} of {self.levels:,} episodes were stopped at the limit of {self.max_steps:,} steps."
        if self.failed:
            yield f"It did not solve {len(self.failed):,} of {self.levels:,}: {named(self.failed)}"
        if len(self.by_size) > 1:
            yield from self._sizes()

    def _sizes(self) -> Parts:
        names = {True: "held out", False: "met in training", None: "as above"}
        rows = [
            (f"{each.size}×{each.size}", names[each.held_out], each.levels, f"{each.solved:.3f}")
            for each in self.by_size
        ]
        yield ""
        yield Table("By the size of the maze", ("size", "mazes", "played", "solved"), rows)
        if scarce := self.scarce_sizes:
            sizes = " and ".join(f"{size}×{size}" for size in scarce)
            yield f"There are so few mazes of {sizes} that training met most of them. The means leave those out."

    @property
    def scarce_sizes(self) -> list[int]:
        """The sizes of which training met most of the mazes that were tried."""
        held_out = {each.size: each.levels for each in self.by_size if each.held_out}
        met = {each.size: each.levels for each in self.by_size if each.held_out is False}
        return [size for size, count in met.items() if count > held_out.get(size, 0)]

    def table(self) -> "DataFrame":
        """A row for each level: its return, whether it was solved, and its steps."""
        from pandas import DataFrame

        return DataFrame(self.outcomes)

    def figures(self) -> Figures:
        return {"evaluation": lambda: viz.plot_evaluation(self._players(), self.title)}

    def to_json(self) -> dict[str, Any]:
        data = super().to_json()
        measured = {name: data[name] for name in _MEASURES if data[name]}
        data |= {name: found["mean"] for name, found in measured.items()}
        data["intervals"] = {name: [found["low"], found["high"]] for name, found in measured.items()}
        data["episodes"] = data.pop("outcomes")
        return data | {"failed": self.failed}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        ends = data["intervals"]
        measured = {name: {"mean": data[name], "low": low, "high": high} for name, (low, high) in ends.items()}
        return super().from_json({**data, **measured, "outcomes": data.get("episodes", ())})

    def _players(self) -> dict[str, dict[str, Estimate]]:
        players = {"agent": self.estimates()}
        if self.random:
            players["random actions"] = self.random.estimates()
        return players


def evaluate(
    agent: Policy,
    *,
    levels: int = 200,
    start_level: int | None = None,
    max_steps: int | None = None,
    seed: int = 0,
    greedy: bool = False,
    env: Environment | None = None,
) -> Evaluation:
    """Play each of some held-out levels once.

    Args:
        agent: Any network or function from frames to logits and values.
        levels: How many to play.
        start_level: Play the levels from this one on, in place of held-out ones.
        max_steps: The steps that each is allowed. By default as in the tests of the agent's run, or else the
            task's own timeout, or else 10,000.
        seed: For sampling the actions.
        greedy: Take the likeliest action instead of sampling.
        env: By default the agent's own. It may also be a `gymnasium.Env`, or the id of one.
    """
    env = environment_of(agent, env)
    chosen = choose_levels(agent, env, levels, start_level)
    max_steps = step_limit(env, max_steps, agent)
    played = evaluate_on(agent, chosen.levels, env, max_steps, seed, greedy, title=str(chosen))
    return with_sizes(played, agent, chosen, env, seed, greedy)


def evaluate_on(
    agent: Policy,
    levels: Sequence[int],
    env: Environment,
    max_steps: int,
    seed: int = 0,
    greedy: bool = False,
    *,
    title: str = "",
) -> Evaluation:
    """As `evaluate`, on levels that have been chosen."""
    episodes = play(agent, levels, max_steps=max_steps, seed=seed, greedy=greedy, env=env, keep_frames=False)
    return Evaluation.of(episodes, max_steps, env, title)


def with_sizes(
    played: Evaluation, agent: Policy, chosen: TestLevels, env: Environment, seed: int = 0, greedy: bool = False
) -> Evaluation:
    """An evaluation of the chosen levels, with its `by_size`. For that, it also plays those that were passed over."""
    if played.solved is None or getattr(env, "game", None) != "maze" or not env.facts(chosen.levels[:1]):
        return played
    by_size = _by_size(played.episodes, env, chosen.held_out or None)
    if chosen.held_out and chosen.passed_over:
        limit = played.max_steps
        met = play(agent, chosen.passed_over, max_steps=limit, seed=seed, greedy=greedy, env=env, keep_frames=False)
        by_size += _by_size(met, env, held_out=False)
    return replace(played, by_size=tuple(sorted(by_size, key=lambda each: each.size)))


def _by_size(episodes: Sequence[Episode], env: Environment, held_out: bool | None) -> list[SizeShare]:
    outcomes = defaultdict(list)
    for episode, size in zip(episodes, env.facts([episode.level for episode in episodes])["size"], strict=True):
        outcomes[size].append(bool(episode.solved))
    return [SizeShare(size, held_out, len(own), intervals.share(own)) for size, own in outcomes.items()]
