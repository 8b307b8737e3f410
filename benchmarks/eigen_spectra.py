"""`decompose` against dense `eigh`, both in float64: python benchmarks/eigen_spectra.py

Our time is the whole call, from the weights to sorted filters. The dense time is `eigh` alone, on forms built
beforehand. The status is 1 if a target is missed.
"""

import statistics
import sys
import time

import torch
from measure import parser

import bimpala
from bimpala.eigen import decompose, quadratic_form


def timed(call, repeats):
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), result


def compare(name, agent, site, directions, target, repeats):
    decompose(agent, site, directions)
    ours, spectra = timed(lambda: decompose(agent, site, directions), 3 * repeats)
    dense = error = 0
    for direction, values in zip(directions, spectra.values, strict=True):
        form = quadratic_form(agent, site, direction)
        seconds, (expected, _) = timed(lambda form=form: torch.linalg.eigh(form), repeats)
        padded = torch.cat([values, values.new_zeros(len(form) - len(values))]).sort().values
        dense, error = dense + seconds, max(error, (padded - expected).abs().max() / expected.abs().max())
    print(f"{name}: {ours:.4f} s, dense {dense:.2f} s, {dense / ours:.0f}x (target {target}x); equal to {error:.0e}")
    return dense / ours >= target


if __name__ == "__main__":
    tiny = parser(__doc__).parse_args().tiny
    torch.manual_seed(0)
    channels = 1 if tiny else 32
    maze = bimpala.Agent(channels=channels, hidden=4) if tiny else bimpala.load("maze")
    wide = bimpala.Agent(channels=channels, kernel=7)
    direction = torch.randn(1, channels)
    met = [
        compare("15 action spectra", maze, "fc", maze.logits.weight, target=10, repeats=1),
        compare("one spectrum of a 7x7 gate", wide, "stage1.block0.gate", direction, target=100, repeats=5),
    ]
    sys.exit(not (tiny or all(met)))
