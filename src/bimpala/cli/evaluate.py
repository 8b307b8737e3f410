"""Play each seeded level once, and give the return, the share solved and the steps, with 95% intervals."""

import argparse

from bimpala.cli.arguments import add_agent, add_out, integer
from bimpala.cli.output import Output, save_results, table
from bimpala.envs import ProcGen, evaluate
from bimpala.errors import InputError
from bimpala.nn import load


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
    game = args.game or agent.origin.game
    if game is None:
        raise InputError(f"{args.agent} was not trained on a ProcGen game: choose one with --game")
    env = ProcGen(game, mode=args.mode or agent.origin.mode, backgrounds=agent.origin.backgrounds)
    settings = {name: getattr(args, name) for name in ("levels", "start_level", "max_steps", "seed", "greedy")}
    result = evaluate(agent, env=env, **settings)

    estimates = {"mean_return": result.mean_return, "solved": result.solved, "mean_steps": result.mean_steps}
    data = {
        **{name: estimate.mean for name, estimate in estimates.items()},
        "intervals": {name: [estimate.low, estimate.high] for name, estimate in estimates.items()},
        "game": env.game,
        "mode": env.mode,
        "trained_steps": agent.origin.steps,
        **settings,
    }
    title = f"{env.game} ({env.mode}), {args.levels:,} levels from {args.start_level:,}"
    rows = [(name, f"{e.mean:.3f}", f"{e.low:.3f} to {e.high:.3f}") for name, e in estimates.items()]
    summary = table(title, ("", "mean", "95% interval"), rows)
    if args.out is None:
        return Output(data, [summary])
    episodes = [
        {"level": e.level, "return": e.rewards.sum(), "solved": e.solved, "steps": len(e.actions)}
        for e in result.episodes
    ]
    return Output(data, [summary, save_results(args.out, data | {"episodes": episodes}, {})])
