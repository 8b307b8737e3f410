"""The CPU time of the facts of steps, of credit for rewards, and of the search for kinds of step.

python benchmarks/steps.py
"""

import contextlib
import io
import tempfile
import time

import numpy as np
import pandas as pd
import torch
from measure import TINY_FIT, parser

import bimpala
from bimpala import dual
from bimpala.cli import main
from bimpala.envs import play
from bimpala.envs.kinds import parse_kind

args = parser(__doc__).parse_args()
torch.set_num_threads(1)
CAUSE = "action == 2 and whole_0 == 3 and real_0 > 0.5"


def timed(work):
    start = time.process_time()
    result = work()
    return result, time.process_time() - start


def fit(folder, *options):
    with contextlib.redirect_stdout(io.StringIO()):
        main(["fit", "--config=cartpole", "--held_out=null", "--spectra=null", f"--run_dir={folder}", *options])


def pushes_right(logits, value):
    return logits.softmax(1)[:, 1]


def planted(count):
    """Steps with 30 facts, whose signal is noise but in the steps of one kind."""
    random = np.random.default_rng(0)
    facts = {"action": random.integers(5, size=count)}
    facts |= {f"whole_{i}": random.integers(10, size=count) for i in range(15)}
    facts |= {f"real_{i}": random.normal(size=count) for i in range(14)}
    table = pd.DataFrame(facts | {"episode": np.arange(count) // 20})
    return table.assign(score=random.normal(size=count) + 3 * parse_kind(CAUSE).holds(table))


with tempfile.TemporaryDirectory() as folder:
    fit(f"{folder}/warm", *TINY_FIT)  # so that no import is timed
    run = f"{folder}/run"
    _, training = timed(lambda: fit(run, *(TINY_FIT if args.tiny else ["--total_steps=40960"])))
    agent = bimpala.load(run)
    frames = np.concatenate([episode.frames for episode in play(agent, range(10**6, 10**6 + 32), max_steps=8)])

    def ask(credit, every=None, played=None):
        question = dual.behaviour(agent, frames, pushes_right, every=every)
        (answer,) = dual.attribute(run, question, credit=credit, played=played, frames=False)
        return answer.table("sample", facts=credit)

    jobs = {
        "the steps and their facts, without an answer": lambda: dual.training_steps(run),
        "a behaviour's scores": lambda: ask(credit=False),
        "its scores, credit and facts": lambda: ask(credit=True),
        "the same with every=16": lambda: ask(credit=True, every=16),
        "the steps first, then the same with played=": lambda: ask(True, 16, dual.training_steps(run)),
        "one recorded layer's scores": lambda: dual.attribute(run, dual.decision(agent, frames[0]), frames=False),
    }
    results = {name: timed(job) for name, job in jobs.items()}

steps, _, exact, shared, *_ = (result for result, _ in results.values())
print(f"training {len(steps):,} steps: {training:.1f} s")
for name, (_, seconds) in results.items():
    print(f"{name:46} {seconds / training:5.2f}× training, {1e6 * seconds / len(steps):4.0f} s a million steps")
print(f"correlation of the credits with every=16 and without: {exact['credit'].corr(shared['credit']):.3f}")
for count in (2_000,) if args.tiny else (250_000, 1_000_000):
    table = planted(count)
    kinds, seconds = timed(lambda table=table: dual.find_kinds(table, by="sample"))
    print(f"kinds of {count:,} steps with 30 facts: {seconds:.1f} s; the first is {kinds.supporting[0].kind}")
