"""The command `evaluate`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from torch import nn

from bimpala import envs, viz
from bimpala.analyses.behaviours import find_behaviour
from bimpala.analyses.chosen_levels import listed_levels, unseen_levels
from bimpala.analyses.commands import Command
from bimpala.analyses.numbers import OPTIONAL, Numbers
from bimpala.analyses.options import Option, whole
from bimpala.analyses.results import Analysis, reserve, save
from bimpala.analyses.subject import Device, Source, Subject
from bimpala.analyses.video import Video
from bimpala.display import Parts, Table, estimate
from bimpala.envs.base import HELD_OUT
from bimpala.envs.play import MAX_LEVELS, level_range, step_limit, stopped_early
from bimpala.errors import InputError
from bimpala.intervals import Estimate
from bimpala.paths import PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

_USUAL_LEVELS = 200
_NAMED = 12  # levels in a sentence


@dataclass(frozen=True, kw_only=True)
class Played:
    """One player's means, their 95% intervals by name, and how it played.

    `stopped` counts the episodes that reached `max_steps` before their end.
    """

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
    stopped: int | None = field(default=None, metadata=OPTIONAL)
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
    """The agent's play, and that of random actions. Only a saved result lists its `episodes`.

    Attributes:
        failed: The levels that it did not solve.
        level, kind: The levels that were listed, or the kind that was asked for.
    """

    COMMAND = "evaluate"

    random: Played | None = None
    episodes: list[dict[str, Any]] | None = field(default=None, metadata=OPTIONAL)
    failed: list[int] | None = field(default=None, metadata=OPTIONAL)
    level: list[int] | None = field(default=None, metadata=OPTIONAL)
    kind: str | None = field(default=None, metadata=OPTIONAL)
    video: str | None = field(default=None, metadata=OPTIONAL)

    def summary(self) -> Parts:
        players = self._players()
        rows = [(name, *(estimate(each[name], ".3f") for each in players.values())) for name in players["agent"]]
        yield Table(self._title(), ("mean [95% interval]", *players), rows)
        if self.stopped and self.max_steps:
            yield stopped_early(self.stopped, self.levels, self.max_steps)
        if self.failed:
            yield f"It did not solve {len(self.failed):,} of {self.levels:,}: {_named(self.failed)}"
        if self.video:
            yield f"Wrote {self.video}"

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
        levels = f"{self.levels:,} levels from {self.start_level:,}" + (f" where {self.kind}" if self.kind else "")
        if self.level:
            levels = f"level{'s' * (len(self.level) > 1)} {_named(self.level)}"
        return f"{self.task or self.game}, {levels}{limit}"


def _named(levels: Sequence[int]) -> str:
    """As --level takes them."""
    more = f" and {len(levels) - _NAMED:,} more" if len(levels) > _NAMED else ""
    return " ".join(map(str, levels[:_NAMED])) + more


def evaluate(
    agent: Source,
    *,
    levels: int = _USUAL_LEVELS,
    start_level: int = HELD_OUT,
    level: int | Sequence[int] | None = None,
    kind: str | None = None,
    max_steps: int | None = None,
    seed: int = 0,
    greedy: bool = False,
    behaviour: Any = None,
    visited: bool = False,
    video: PathLike | None = None,
    pixel_map: bool = False,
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
    subject = Subject.open(agent, device, into, game, env, at, mode=mode)
    env = subject.env
    outputs = None if out is None else reserve(Evaluated, out)
    if pixel_map and video is None:
        raise InputError("--pixel_map goes only with --video")
    film = None if video is None else Video(video, env, pixel_map)
    chosen = _chosen(subject, env, levels, start_level, level, kind)
    settings: dict = {"max_steps": max_steps, "seed": seed}
    tendency = None
    if behaviour:
        own = None if level is None and kind is None else chosen
        asking = {"agent": subject.agent, "levels": own, "start_level": start_level, **settings}
        tendency = find_behaviour(behaviour, env, visited=visited, **asking)
    elif visited:
        raise InputError("--visited goes only with --behaviour")

    def evaluation(policy: Any, greedy: bool) -> envs.Evaluation:
        episodes = envs.play(policy, chosen, max_steps=max_steps, seed=seed, greedy=greedy, env=env, keep_frames=False)
        return envs.Evaluation.of(episodes, step_limit(env, max_steps), env)

    played = evaluation(subject.agent, greedy)
    subject.warn_if_trained_on([episode.level for episode in played.episodes])
    random = evaluation(envs.random_policy(env), greedy=False)
    if film:
        failures_first = sorted(played.episodes, key=lambda episode: episode.solved)
        film.write(failures_first if level is None else played.episodes, env, subject.agent)

    task = {name: getattr(env, name, None) for name in ("game", "mode", "four_moves", "max_size", "random_start")}
    settings |= task | {"task": env.title, "levels": len(chosen), "start_level": chosen[0]}
    settings["max_steps"] = step_limit(env, max_steps)

    def means(policy: Any, evaluation: envs.Evaluation) -> dict[str, Any]:
        estimates = evaluation.estimates()
        if tendency:
            estimates["behaviour"] = tendency[1].of(policy)
        return {
            **{name: each.mean for name, each in estimates.items()},
            "intervals": {name: (each.low, each.high) for name, each in estimates.items()},
            "stopped": evaluation.stopped,
            "behaviour_name": tendency[0] if tendency else None,
        }

    numbers = Evaluated(
        **means(subject.agent, played),
        **settings,
        trained_steps=subject.agent.origin.steps,
        greedy=greedy,
        random=Played(**means(envs.random_policy(env), random), **settings, trained_steps=0, greedy=False),
        episodes=None if out is None else played.rows(),
        failed=[episode.level for episode in played.episodes if not episode.solved],
        level=None if level is None else chosen,
        kind=kind,
        video=None if film is None else str(film.path),
    )
    return save(numbers, outputs, played)


def _chosen(
    subject: Subject,
    env: envs.Environment,
    levels: int,
    start_level: int,
    level: int | Sequence[int] | None,
    kind: str | None,
) -> list[int]:
    if level is not None:
        if kind is not None or (levels, start_level) != (_USUAL_LEVELS, HELD_OUT):
            raise InputError("give either --level, or --levels, --start_level and --kind")
        return listed_levels(level)
    if kind is not None:
        return unseen_levels(subject, levels, kind, start_level, env)
    return list(level_range(start_level, levels, MAX_LEVELS))


COMMAND = Command(
    evaluate,
    Evaluated,
    {
        "--level": Option("play just these levels", whole, nargs="+"),
        "--video": Option("write a GIF of up to 8 levels: those of --level, or failures first", metavar="FILE.gif"),
        "--pixel_map": Option("colour the video: red pixels count for the action taken, blue against", const=True),
        "--greedy": Option("take the likeliest action instead of sampling", const=True),
        "--out": Option("folder for the result (default: nothing is saved)"),
    },
)
