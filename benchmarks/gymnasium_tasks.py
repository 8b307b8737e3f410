"""Train `--config gymnasium` on Gymnasium's tasks, and give the held-out play and the CPU time of each run.

python benchmarks/gymnasium_tasks.py --ids Acrobot-v1 MiniGrid-Empty-8x8-v0 --seeds 1 2 3
"""

import tempfile
import time

import measure

import bimpala.training


def main():
    parser = measure.parser(__doc__)
    parser.add_argument("--ids", nargs="+", default=["Acrobot-v1", "MiniGrid-Empty-8x8-v0"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--levels", type=int, default=50)
    options = parser.parse_args()
    if options.tiny:
        options.seeds = [1]
        options.levels = 1
    print(f"Importing took {time.process_time():.0f} s of CPU time")
    for seed in options.seeds:
        for id in options.ids:
            settings = {"data.env.id": id, "seed_everything": seed, "trainer.enable_progress_bar": False}
            if options.tiny:
                settings |= {"total_steps": 256, "data.rollout_steps": 8, "held_out": None}
            with tempfile.TemporaryDirectory() as folder:
                start = time.process_time()
                agent = bimpala.fit("gymnasium", settings, run_dir=folder).agent()
                seconds = time.process_time() - start
            played = bimpala.envs.evaluate(agent, levels=options.levels)
            scores = f"return {played.mean_return:.2f}, solved {played.solved:.0%}"
            print(f"{id}, seed {seed}: {scores}, {seconds:.0f} s of CPU time", flush=True)


if __name__ == "__main__":
    main()
