"""Train `--config gymnasium` on Gymnasium's tasks, and give the held-out play and the CPU time of each run.

python benchmarks/gymnasium_tasks.py --ids Acrobot-v1 MiniGrid-Empty-8x8-v0 --seeds 1 2 3
"""

import json
import tempfile

import measure

import bimpala


def main():
    parser = measure.parser(__doc__)
    parser.add_argument("--ids", nargs="+", default=["Acrobot-v1", "MiniGrid-Empty-8x8-v0"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--levels", type=int, default=50)
    options = parser.parse_args()
    if options.tiny:
        options.seeds = [1]
        options.levels = 1
    arms = {id.replace("/", "_"): {"data.env.id": id} for id in options.ids}
    config = {"base": "gymnasium", "sweep": {"seeds": options.seeds, "arms": arms}}
    sizes = {"total_steps": 256, "data.rollout_steps": 8, "held_out": None} if options.tiny else {}
    with tempfile.TemporaryDirectory() as folder:
        trained = bimpala.sweep(config, sizes, out=folder, jobs=0)
        for id, runs in zip(options.ids, trained.arms.values(), strict=True):
            for seed, run in runs.items():
                played = bimpala.envs.evaluate(run.agent(), levels=options.levels)
                solved = "" if played.solved is None else f", solved {played.solved:.0%}"
                seconds = json.loads(run.finished_file.read_bytes())["cpu_seconds"]
                print(f"{id}, seed {seed}: return {played.mean_return:.2f}{solved}, {seconds:.0f} s of CPU time")


if __name__ == "__main__":
    main()
