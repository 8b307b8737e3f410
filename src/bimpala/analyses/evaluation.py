"""The command `evaluate`."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from torch import nn

from bimpala import envs, viz
from bimpala.analyses.behaviours import find_behaviour
from bimpala.analyses.commands import Command
from bimpala.analyses.numbers import OPTIONAL, Numbers
from bimpala.analyses.options import Option
from bimpala.analyses.results import Analysis, reserve, save
from bimpala.analyses.subject import Device, Source, Subject
from bimpala.display import Parts, Table, estimate
from bimpala.envs.base import HELD_OUT
from bimpala.errors import InputError
from bimpala.intervals import Estimate
from bimpala.paths import PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


@dataclass(frozen=True, kw_only=True)
class Played:
    """One player's means, their 95% intervals by name, and how it played."""

    mean_return: float
    solved: float
    mean_steps: float
    intervals: dict[str, tuple[float, float]]
    levels: int
    start_level: int
    max_steps: int | None
    seed: int
    game: str | None
    mode: str | None
    four_moves: bool | None = None
    max_size: int | None = None
    random_start: bool | None = None
    task: str | None = None
    trained_steps: int | None
    greedy: bool
    behaviour: float | None = field(default=None, metadata=OPTIONAL)
    behaviour_name: str | None = field(default=None, metadata=OPTIONAL)

    def estimates(self) -> dict[str, Estimate]:
        means = {"mean_return": self.mean_return, "solved": self.solved, "mean_steps": self.mean_steps}
        found = {name: Estimate(mean, *self.intervals[name]) for name, mean in means.items()}
        if self.behaviour is not None:
            name = self.behaviour_name or "behaviour"
            found[f"behaviour {name}" if name in found else name] = Estimate(
                self.behaviour, *self.intervals["behaviour"]
            )
        return found


@dataclass(frozen=True, kw_only=True)
class Evaluated(Played, Numbers):
    """The agent's play, and that of random actions. Only a saved result lists its `episodes`."""

    COMMAND = "evaluate"

    random: Played | None = None
    episodes: list[dict[str, Any]] | None = field(default=None, metadata=OPTIONAL)

    def summary(self) -> Parts:
        players = self._players()
        rows = [(name, *(estimate(each[name], ".3f") for each in players.values())) for name in players["agent"]]
        yield Table(self._title(), ("mean [95% interval]", *players), rows)

    def table(self) -> "DataFrame":
        from pandas import DataFrame

        return DataFrame(
            {"player": player, "measure": measure, **asdict(found)}
            for player, estimates in self._players().items()
            for measure, found in estimates.items()
        )

    def plot(self) -> "Figure":
        return viz.plot_evaluation(self._players(), self._title())

    def _players(self) -> dict[str, dict[str, Estimate]]:
        return {"agent": self.estimates()} | ({"random actions": self.random.estimates()} if self.random else {})

    def _title(self) -> str:
        limit = "" if self.max_steps is None else f", at most {self.max_steps:,} steps"
        return f"{self.task or self.game}, {self.levels:,} levels from {self.start_level:,}{limit}"


def evaluate(
    agent: Source,
    *,
    levels: int = 200,
    start_level: int = HELD_OUT,
    max_steps: int | None = None,
    seed: int = 0,
    greedy: bool = False,
    behaviour: Any = None,
    game: str | None = None,
    mode: str | None = None,
    at: int | None = None,
    env: envs.Environment | None = None,
    into: nn.Module | None = None,
    device: Device = None,
    out: PathLike | None = None,
) -> Analysis[Evaluated]:
    """Play each seeded level once, and give the return, the share solved and the steps, beside random actions'.

    Nothing is saved without `out`. The `result` is the agent's `Evaluation`.
    """
    if env is not None and mode is not None:
        raise InputError("give either `env` or `mode`")
    subject = Subject.open(agent, device, into, game, env, at)
    env = subject.env if mode is None else envs.ProcGen.of(subject.agent, mode=mode)
    settings: dict = {"levels": levels, "start_level": start_level, "max_steps": max_steps, "seed": seed}
    tendency = behaviour and find_behaviour(behaviour, env, start_level=start_level)
    outputs = None if out is None else reserve(Evaluated, out)
    played = envs.evaluate(subject.agent, env=env, greedy=greedy, **settings)
    subject.warn_if_trained_on([episode.level for episode in played.episodes])
    random = envs.evaluate(envs.random_policy(env), env=env, **settings)

    task = {name: getattr(env, name, None) for name in ("game", "mode", "four_moves", "max_size", "random_start")}
    settings |= task | {"task": env.title}

    def means(policy: Any, evaluation: envs.Evaluation) -> dict[str, Any]:
        estimates = evaluation.estimates()
        if tendency:
            estimates["behaviour"] = tendency[1].of(policy)
        return {
            **{name: each.mean for name, each in estimates.items()},
            "intervals": {name: (each.low, each.high) for name, each in estimates.items()},
            "behaviour_name": tendency[0] if tendency else None,
        }

    numbers = Evaluated(
        **means(subject.agent, played),
        **settings,
        trained_steps=subject.agent.origin.steps,
        greedy=greedy,
        random=Played(**means(envs.random_policy(env), random), **settings, trained_steps=0, greedy=False),
        episodes=None if out is None else played.rows(),
    )
    return save(numbers, outputs, played)


COMMAND = Command(
    evaluate,
    Evaluated,
    {
        "--greedy": Option("take the likeliest action instead of sampling", const=True),
        "--mode": Option("easy or hard (default: the agent's own)"),
        "--out": Option("folder for the result (default: nothing is saved)"),
    },
)
