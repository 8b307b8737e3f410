"""Playing episodes. Each level is played once and to its end, so short episodes are not favoured."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int, Shaped

from bimpala.display.progress import progress
from bimpala.envs.actions import FOUR_MOVES
from bimpala.envs.base import Environment, Frame, Game
from bimpala.envs.gymnasium_env import as_environment
from bimpala.envs.maze.tile_game import TileGame
from bimpala.envs.maze.tiles import draw_mazes
from bimpala.envs.origins import environment_of
from bimpala.envs.pictures import SIDE, shown
from bimpala.envs.procgen_game import ProcGenGame
from bimpala.envs.testing import step_limit
from bimpala.errors import InputError, integer

if TYPE_CHECKING:
    from torch import Tensor

    from bimpala.policies.contract import Player

Policy = Callable[[Any], Any]  # from frames to logits and values, in any form that `policies` reads
_SIDE_BY_SIDE = 32  # larger batches fall out of a CPU's cache


@dataclass(frozen=True)
class Episode:
    """One played level. `frames[t]`, if kept, is what the agent saw when it took `actions[t]`.

    It was `stopped` if the limit on steps came before its end. `solved` is None if the task has no meaning for that.
    """

    level: int
    actions: Int[np.ndarray, " step"]
    rewards: Float[np.ndarray, " step"]
    solved: bool | None
    frames: Shaped[np.ndarray, "step ..."] | None
    stopped: bool = False

    def shown(self, env: Environment, steps: Iterable[int] | None = None, side: int = SIDE) -> list[Frame]:
        """What to draw for these steps, by default all: the environment's renderings, or else the frames."""
        if self.frames is None:
            raise InputError("this episode did not keep its frames: play it with keep_frames=True")
        chosen = range(len(self.frames)) if steps is None else steps
        frames = {step: self.frames[step] for step in chosen}
        return shown(as_environment(env), self.level, self.actions.tolist(), frames, side)


def first_frames(env: Environment, levels: Sequence[int]) -> Shaped[np.ndarray, "level ..."]:
    """What an agent sees as each level begins."""
    games = map(env.make_level, levels)
    return np.concatenate([frames_of(list(islice(games, _SIDE_BY_SIDE))) for _ in range(0, len(levels), _SIDE_BY_SIDE)])


def frames_of(games: Sequence[Game]) -> Shaped[np.ndarray, "game ..."]:
    """What games see now. Those that are drawn from tiles are drawn together."""
    tiled = [game for game in games if isinstance(game, TileGame)]
    if len(tiled) == len(games):
        return draw_mazes(tiled[0].mode, [game.cells for game in tiled])
    return np.stack([game.frame for game in games])


def random_policy(env: Environment) -> Policy:
    """The baseline: it takes each of an environment's actions equally often.

    Args:
        env: The environment in which it will play.
    """
    import torch

    actions = as_environment(env).actions
    return lambda frames: (torch.zeros(len(frames), actions), torch.zeros(len(frames)))


def play(
    agent: Policy,
    levels: Sequence[int],
    *,
    max_steps: int | None = None,
    seed: int = 0,
    greedy: bool = False,
    env: Environment | None = None,
    keep_frames: bool = True,
) -> list[Episode]:
    """Play each level once, and return the episodes.

    Args:
        agent: Any network or function from frames to logits and values.
        levels: Their numbers.
        max_steps: The steps that each is allowed. By default as in the tests of the agent's run, or else the
            task's own timeout, or else 10,000.
        seed: For sampling the actions. A level's random numbers depend only on this and that level.
        greedy: Take the likeliest action instead of sampling.
        env: By default the agent's own. It may also be a `gymnasium.Env`, or the id of one.
        keep_frames: Keep what the agent saw.
    """
    from bimpala.policies.contract import Player

    env = environment_of(agent, env)
    env.check_in_view(agent)
    games = map(env.make_level, levels)
    limit = step_limit(env, max_steps, agent)
    player = Player(agent, env.actions)
    played = play_games(player, games, len(levels), max_steps=limit, seed=seed, greedy=greedy, keep_frames=keep_frames)
    return played if env.solved_means else [replace(episode, solved=None) for episode in played]


def play_games(
    agent: Policy,
    games: Iterable[Game],
    count: int,
    *,
    max_steps: int | None = None,
    seed: int = 0,
    greedy: bool = False,
    keep_frames: bool = True,
) -> list[Episode]:
    """Play one episode in each of `count` games, from the state that it is in."""
    max_steps = None if max_steps is None else integer("max_steps", max_steps, 1, 10**9)
    seed = integer("seed", seed, 0, 2**63)
    agent = _as_player(agent)
    waiting = enumerate(games)
    attempts: dict[int, _Attempt] = {}
    episodes: dict[int, Episode] = {}
    with progress(None, "playing", total=count, unit="level") as bar:
        while True:
            attempts |= {
                i: _Attempt(game, seed, keep_frames) for i, game in islice(waiting, _SIDE_BY_SIDE - len(attempts))
            }
            if not attempts:
                return [episodes[i] for i in sorted(episodes)]
            # A stuck agent sees the same frames again and again, so the network is asked only about new ones.
            if puzzled := [attempt for attempt in attempts.values() if attempt.view not in attempt.known]:
                logits = outputs(agent, frames_of([attempt.game for attempt in puzzled]))[0].numpy()
                if not greedy:
                    agent.refuse_q_values()
                for attempt, row in zip(puzzled, logits, strict=True):
                    attempt.known[attempt.view] = row
            for i, attempt in list(attempts.items()):
                if (episode := attempt.move(greedy, max_steps)) is not None:
                    episodes[i] = episode
                    del attempts[i]
                    bar.update()


def outputs(agent: Policy, frames: Shaped[np.ndarray, "frame ..."]) -> tuple["Tensor", "Tensor"]:
    """An agent's logits and values for any number of frames, as float64 on the CPU."""
    import torch

    player = _as_player(agent)
    answers = [player(batch) for batch in torch.from_numpy(frames).split(_SIDE_BY_SIDE)]
    logits = torch.cat([logits for logits, _ in answers]).double().cpu()
    if not logits.amax(dim=1).isfinite().all():
        raise InputError("the agent's logits are not finite, so it has no policy")
    values = [value for _, value in answers if value is not None]
    return logits, torch.cat(values).double().cpu() if values else logits[:, 0] * torch.nan


def _as_player(agent: Policy) -> "Player":
    from bimpala.policies.contract import Player

    return agent if isinstance(agent, Player) else Player(agent)


class _Attempt:
    """One episode while it is played."""

    def __init__(self, game: Game, seed: int, keep_frames: bool) -> None:
        self.game, self.level = game, game.level
        self.random = np.random.default_rng([seed, game.level])
        self.known: dict[Hashable, np.ndarray] = {}
        self.actions: list[int] = []
        self.rewards: list[float] = []
        self.frames: list[np.ndarray] | None = [] if keep_frames else None
        self._look()

    def _look(self) -> None:
        self.view = self.game.frame_key()

    def move(self, greedy: bool, max_steps: int | None) -> Episode | None:
        logits = self.known[self.view]
        offered = self.game.actions if isinstance(self.game, ProcGenGame | TileGame) else len(logits)
        if offered != len(logits) and len(FOUR_MOVES) in (offered, len(logits)):  # the numbers would mean other moves
            raise InputError(f"this game has {offered} actions, but the agent has {len(logits)}: see `four_moves`")
        action = int((logits if greedy else logits + self.random.gumbel(size=len(logits))).argmax())
        if self.frames is not None:
            self.frames.append(self.game.frame.copy())
        reward, ended, solved = self.game.step(action)
        self.actions.append(action)
        self.rewards.append(reward)
        if not ended and len(self.actions) != max_steps:
            self._look()
            return None
        frames = None if self.frames is None else np.stack(self.frames)
        return Episode(self.level, np.array(self.actions), np.array(self.rewards), solved, frames, not ended)
