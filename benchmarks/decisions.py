"""Whether the top samples behind one decision matter, and find a planted cause, in the quickstart's agent.

    python benchmarks/decisions.py 1 2 3    # the seeds

One level in 64 has a red mark, and there each move down earns a small reward. The samples that took it are the planted
cause of that logit on marked frames. Other frames test retraining without the top samples.
"""

import tempfile

import numpy as np
from measure import parser

import bimpala
from bimpala import dual, envs
from bimpala.cli.allocator import keep_freed_memory
from bimpala.envs.base import HELD_OUT

EVERY, DOWN, BONUS = 64, 1, 2.0
STEPS = 150_000  # a third of the quickstart's, since each seed trains nine times
TINY = {"total_steps": 512, "data.num_envs": 32}  # enough samples that 0.5% of them is some


class Marked(envs.ProcGen):
    def make(self, seed):
        return MarkedGame(super().make(seed))

    def make_level(self, level):
        return MarkedGame(super().make_level(level))


class MarkedGame(envs.Game):
    def __init__(self, game):
        self.game = game

    level = property(lambda self: self.game.level)

    @property
    def frame(self):
        frame = self.game.frame.copy()
        if self.level % EVERY == 0:
            frame[18:21, 18:21] = (255, 0, 0)  # inside the agent's crop
        return frame

    def step(self, action):
        bonus = BONUS * (self.level % EVERY == 0 and action == DOWN)
        reward, ended, solved = self.game.step(action)
        return reward + bonus, ended, solved

    def reset(self):
        self.game.reset()

    def get_state(self):
        return self.game.get_state()

    def set_state(self, state):
        self.game.set_state(state)


def train(seeds, folder, tiny):
    quiet = {"data.workers": 0, "held_out": None, "attention_maps": None, "spectra": None}
    marked = {"data.env.class_path": "decisions.Marked", "total_steps": STEPS}
    config = {"base": "quickstart", "sweep": {"seeds": seeds, "arms": {"marked": marked}}}
    return bimpala.sweep(config, (quiet | TINY) if tiny else quiet, out=folder, jobs=0 if tiny else None).arms["marked"]


def measure(seed, run, tiny):
    agent, env = run.agent(), Marked(backgrounds=False, four_moves=True, max_size=7, random_start=True)
    solved = envs.evaluate(agent, levels=2 if tiny else 500, max_steps=40, env=envs.ProcGen(**env.options)).solved

    marked = np.stack([env.make_level(HELD_OUT + EVERY * i).frame for i in range(1 if tiny else 20)])
    answers = dual.attribute(run, dual.decision(agent, marked, action=DOWN), frames=False, env=env)
    table = answers[0].table("sample", facts=False)
    planted = ((table["level"] % EVERY == 0) & (table["action"] == DOWN)).to_numpy()
    found = [np.mean([planted[s.id] for a in answers for s in getattr(a, end)]) for end in ("supporting", "attended")]
    learnt = agent(marked)[0].softmax(dim=1)[:, DOWN].mean().item()
    print(f"seed {seed}: solves {solved.mean:.1%}, and moves down on marked frames with probability {learnt:.2f}")
    print(f"  planted, of the top 10: dual form {found[0]:.0%}, raw attention {found[1]:.0%}, all {planted.mean():.1%}")

    plain = np.stack([env.make_level(HELD_OUT + i).frame for i in ((1,) if tiny else (1, 2))])
    checks = dual.verify(run, dual.decision(agent, plain), share=0.005, trials=1 if tiny else 3, env=env)
    chance = np.abs([check.random for check in checks]).mean()
    for name in ("top", "attention", "random"):
        changes = np.array([getattr(check, name) for check in checks])
        size = np.abs(changes).mean() / chance
        print(f"  without the {name} samples: mean change {changes.mean():+.2f}, of {size:.1f}× random's size")
        print(f"    each: {changes.round(2).tolist()}")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("seeds", type=int, nargs="*", default=[1, 2, 3])
    args = options.parse_args()
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        for seed, run in train(args.seeds[:1] if args.tiny else args.seeds, folder, args.tiny).items():
            measure(seed, run, args.tiny)
