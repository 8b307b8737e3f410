"""How the CPU time of a behaviour's gradient grows with its frames.

python benchmarks/behaviour_frames.py [--frames 6000] [--repeats 7]
"""

import time

import measure
import numpy as np
import torch

from bimpala import dual, nn


def second_action(logits, value):
    return logits.softmax(1)[:, 1]


def seconds(agent, frames):
    start = time.process_time()
    dual.behaviour(agent, frames, second_action)
    return time.process_time() - start


parser = measure.parser(__doc__)
parser.add_argument("--frames", type=int, default=6000)
parser.add_argument("--repeats", type=int, default=7)
options = parser.parse_args()
if options.tiny:
    options.frames = 100
    options.repeats = 1

torch.set_num_threads(1)
agent = nn.MLP(4, actions=2)
many = np.random.default_rng(0).normal(size=(10 * options.frames, 4)).astype(np.float32)
few = many[: options.frames]
seconds(agent, few)
short, long = np.median([(seconds(agent, few), seconds(agent, many)) for _ in range(options.repeats)], axis=0)
print(f"{len(few):,} frames: {short:.3f} s; {len(many):,} frames: {long:.3f} s; {long / short:.1f}×")
