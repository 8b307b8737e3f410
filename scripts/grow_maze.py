"""Train the bundled agent `maze_small` again: `maze_cpu`'s network, on mazes that grow from 7×7 to 15×15.

    python scripts/grow_maze.py          # run it again to continue where it stopped
    python scripts/grow_maze.py --tiny   # tiny sizes, to check that every step works

The network's weights fit any crop, so each stage reads only the cells of its largest maze, and begins with the weights
of the stage before. A step in a 7×7 maze costs a quarter of one in a 15×15 maze.
"""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

import bimpala
from bimpala.hardware.allocator import keep_freed_memory

TINY = {"total_steps": 256, "data.num_envs": 16, "data.minibatch_size": 64, "held_out": None}


class Stage(NamedTuple):
    largest: int
    crop: int
    steps: int
    gamma: float
    limit: int
    rate: float

    def settings(self) -> dict[str, Any]:
        return {
            "data.env.max_size": self.largest,
            "model.network.crop": self.crop,
            "total_steps": self.steps,
            "data.gamma": self.gamma,
            "data.max_episode_steps": self.limit,
            "optimizer.lr": self.rate,
        }


STAGES = (
    Stage(largest=7, crop=30, steps=400_000, gamma=0.9, limit=24, rate=4e-3),
    Stage(largest=11, crop=48, steps=1_200_000, gamma=0.93, limit=40, rate=3e-3),
    Stage(largest=15, crop=64, steps=1_400_000, gamma=0.95, limit=64, rate=2e-3),
)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, help="default: logs/grow_maze")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, whose agent has learnt nothing")
    options = parser.parse_args(argv)
    out = options.out or Path("logs", "grow_maze-tiny" if options.tiny else "grow_maze")
    keep_freed_memory()

    seconds = 0.0
    earlier = None
    for number, stage in enumerate(STAGES):
        name = f"up_to_{stage.largest}"
        config = {"base": "maze_cpu", "weights_from": earlier, "sweep": {"arms": {name: stage.settings()}}}
        seed = len(STAGES) * options.seed + number  # a stage with its parent's seed would meet the same levels
        (run,) = bimpala.sweep(config, TINY if options.tiny else {}, out=out / name, seeds=[seed], jobs=0).runs
        seconds += json.loads(run.finished_file.read_bytes())["cpu_seconds"]
        earlier = str(run.agent_file_at(None).resolve())
    print(f"The stages took {seconds / 60:.1f} minutes of CPU time. The agent is in {run}.")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
