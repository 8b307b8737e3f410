"""The command `evaluate`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bimpala.analyses.analysis import Analysis, Destination
from bimpala.analyses.behaviours import find_behaviour
from bimpala.analyses.subject import Source, Subject
from bimpala.analyses.video import Video
from bimpala.envs import Evaluation, random_policy
from bimpala.envs.evaluation import evaluate_on, with_sizes
from bimpala.errors import InputError
from bimpala.storage.paths import PathLike

_USUAL_LEVELS = 200


def evaluate(
    agent: Source,
    *,
    levels: int | None = None,
    start_level: int | None = None,
    level: int | Sequence[int] | None = None,
    kind: str | None = None,
    max_steps: int | None = None,
    seed: int = 0,
    greedy: bool = False,
    behaviour: Any = None,
    visited: bool = False,
    video: PathLike | None = None,
    pixel_map: bool = False,
    out: PathLike | None = None,
    **options: Any,
) -> Analysis[Evaluation]:
    """Play held-out levels, and give the return, the share solved and the steps, beside those of random actions.

    Args:
        agent: A bundled name such as maze, a run folder, a checkpoint, an agent file or a state dict.
        levels: How many levels to play. By default, 200.
        start_level: Play the levels from this one on, whether or not they are held out.
        level: Play just these levels.
        kind: Play held-out levels that meet a condition, such as "cheese_in_corner == False and size >= 5".
        max_steps: The steps that each level is allowed. By default, as in the run's own tests, or else the task's
            timeout.
        seed: For sampling the actions.
        greedy: Take the likeliest action instead of sampling.
        behaviour: Also measure this: return; in the maze, shortest_path or corner; or your own package.Class or
            package.function.
        visited: Take your measure over the frames that the agent visits, and not over first frames.
        video: Write a GIF of up to 8 levels to this file: those of --level, or else the failures first.
        pixel_map: Colour the video. Red pixels count for the action that was taken, and blue ones against it.
        out: A folder for the result. Without one, nothing is saved.
        options: How to load the agent: `at`, `game`, `mode`, `env`, `into` and `device`, as for `Subject.open`.
    """
    if level is not None and levels is not None:
        raise InputError("give either --level or --levels")
    if visited and behaviour is None:
        raise InputError("--visited goes only with --behaviour")
    if pixel_map and video is None:
        raise InputError("--pixel_map goes only with --video")
    subject = Subject.open(agent, **options)
    env = subject.env
    chosen = subject.choose_levels(_USUAL_LEVELS if levels is None else levels, start_level, kind=kind, listed=level)
    max_steps = subject.step_limit(max_steps)
    film = None if video is None else Video(video, env, pixel_map)

    name = measure = None
    if behaviour is not None:
        asking = {"agent": subject.agent, "max_steps": max_steps, "seed": seed, "start_level": start_level}
        own = list(chosen) if chosen.listed or kind else None
        name, measure = find_behaviour(behaviour, env, visited=visited, levels=own, **asking)
    settings = chosen.settings() | {"max_steps": max_steps, "seed": seed, "greedy": greedy, "behaviour_name": name}
    settings |= {"visited": visited, "trained_steps": subject.agent.origin.steps}
    destination = Destination(None, subject.about | settings)
    if out is not None:
        destination = subject.destination(["evaluate"], settings, out)

    title = f"{env.title}: {chosen}, for at most {max_steps:,} steps"
    played = evaluate_on(subject.agent, chosen.levels, env, max_steps, seed, greedy, title=title)
    played = with_sizes(played, subject.agent, chosen, env, seed, greedy)
    random = evaluate_on(random_policy(env), chosen.levels, env, max_steps, seed)
    if measure is not None:
        played = replace(played, behaviour=measure.of(subject.agent), behaviour_name=name)
        random = replace(random, behaviour=measure.of(random_policy(env)), behaviour_name=name)
    if film:
        failures_first = sorted(played.episodes, key=lambda episode: bool(episode.solved))
        film.write(played.episodes if chosen.listed else failures_first, env, subject.agent)
    return destination.save(replace(played, random=random))
