"""Train a grid of games, gates and seeds, one run after another. Run it again to continue where it stopped.

    python scripts/grid.py --out logs/grid                # the four games of Figure 4, at full size
    python scripts/grid.py --out logs/small --small       # the same with the quickstart network, for a CPU
    bimpala compare logs/grid/*

Options that this script does not know go to every `bimpala fit`.
"""

import argparse
import itertools
import subprocess
import sys
from pathlib import Path

from bimpala import InputError
from bimpala.cli.arguments import integer
from bimpala.envs import GAMES
from bimpala.errors import choice
from bimpala.nn.gates import ACTIVATIONS


def settings(game: str, small: bool) -> list[str]:
    """The maze's configs cut episodes and discount steeply, which would hide the other games' rewards."""
    if small:
        return [
            "--config=quickstart",
            *([] if game == "maze" else ["--data.max_episode_steps=null", "--data.gamma=0.99"]),
        ]
    return ["--config=bimpala_maze" if game == "maze" else "--config=ppo"]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--out", type=Path, default=Path("logs/grid"), help="the folder of the run folders")
    parser.add_argument("--games", nargs="+", default=["maze", "heist", "plunder", "dodgeball"])
    parser.add_argument("--gates", nargs="+", default=["bilinear", "relu"])
    parser.add_argument("--seeds", nargs="+", type=integer, default=[1, 2, 3])
    parser.add_argument("--small", action="store_true", help="train the quickstart network")
    args, overrides = parser.parse_known_args()
    try:
        games = [choice("game", game, GAMES) for game in args.games]
        gates = [choice("gate", gate, ACTIVATIONS) for gate in args.gates]
    except InputError as error:
        parser.error(str(error))

    runs = list(itertools.product(args.seeds, games, gates))  # seed by seed, so that a partial grid is whole
    for number, (seed, game, gate) in enumerate(runs, 1):
        folder = args.out / f"{game}-{gate}-{seed}"
        print(f"Run {number} of {len(runs)}: {folder}", flush=True)
        chosen = [
            f"--data.env.game={game}",
            f"--model.network.gate={gate}",
            f"--seed_everything={seed}",
            "--recorder=null",
        ]
        command = ["fit", *settings(game, args.small), *chosen, *overrides, f"--run_dir={folder}", "--resume"]
        if status := subprocess.run([sys.executable, "-m", "bimpala", *command]).returncode:
            return status
    return 0


if __name__ == "__main__":
    try:
        raise SystemExit(main())
    except KeyboardInterrupt:
        raise SystemExit(130) from None
