"""Play each seeded level once, and give the return, the share solved and the steps, beside random actions'."""

import argparse
from typing import Any

from bimpala.cli.arguments import add_agent, add_out, integer
from bimpala.cli.output import Output, save_results, table
from bimpala.envs import Evaluation, ProcGen, evaluate, random_policy
from bimpala.errors import InputError
from bimpala.nn import load

_MEASURES = ("mean_return", "solved", "mean_steps")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_agent(parser)
    parser.add_argument("--levels", type=integer, default=200, help="how many levels (default: 200)")
    parser.add_argument("--start_level", type=integer, default=1_000_000, help="the first (default: 1000000)")
    parser.add_argument("--max_steps", type=integer, help="steps allowed a level (default: the game's own timeout)")
    parser.add_argument("--seed", type=integer, default=0, help="seed for sampling actions (default: 0)")
    parser.add_argument("--greedy", action="store_true", help="take the likeliest action instead of sampling")
    parser.add_argument("--game", help="a game other than the agent's own")
    parser.add_argument("--mode", help="easy or hard (default: the agent's own)")
    parser.add_argument("--at", type=integer, help="for a run folder, its last agent at or before this step")
    add_out(parser, default="nothing is saved")


def run(args: argparse.Namespace) -> Output:
    agent = load(args.agent, step=args.at).to(args.device)
    if (args.game or agent.origin.game) is None:
        raise InputError(f"{args.agent} was not trained on a ProcGen game: choose one with --game")
    env = ProcGen.of(agent, game=args.game, mode=args.mode)
    settings = {name: getattr(args, name) for name in ("levels", "start_level", "max_steps", "seed")}
    result = evaluate(agent, env=env, greedy=args.greedy, **settings)
    random = evaluate(random_policy(env), env=env, **settings)

    task = {name: getattr(env, name) for name in ("game", "mode", "four_moves", "max_size", "random_start")}
    data = {
        **_scores(result),
        **task,
        "trained_steps": agent.origin.steps,
        **settings,
        "greedy": args.greedy,
        "random": {**_scores(random), **task, "trained_steps": 0, **settings, "greedy": False},
    }
    limit = "" if args.max_steps is None else f", at most {args.max_steps:,} steps"
    title = f"{env.title}, {args.levels:,} levels from {args.start_level:,}{limit}"
    rows = [
        (name, *(text for e in pair for text in (f"{e.mean:.3f}", f"{e.low:.3f} to {e.high:.3f}")))
        for name in _MEASURES
        for pair in [(getattr(result, name), getattr(random, name))]
    ]
    summary = table(title, ("", "mean", "95% interval", "random actions", "95% interval"), rows)
    if args.out is None:
        return Output(data, [summary])
    episodes = [
        {"level": e.level, "return": e.rewards.sum(), "solved": e.solved, "steps": len(e.actions)}
        for e in result.episodes
    ]
    return Output(data, [summary, save_results(args.out, data | {"episodes": episodes}, {})])


def _scores(result: Evaluation) -> dict[str, Any]:
    estimates = {name: getattr(result, name) for name in _MEASURES}
    intervals = {name: [estimate.low, estimate.high] for name, estimate in estimates.items()}
    return {**{name: estimate.mean for name, estimate in estimates.items()}, "intervals": intervals}
