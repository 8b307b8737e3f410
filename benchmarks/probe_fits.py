"""How much the cheese probe's SVD depends on how it is fitted: python benchmarks/probe_fits.py

Each row gives the range over the six blocks, on 1,000 pairs of mazes. Weights are on activations as they are.
"""

import numpy as np
import torch
from measure import parser

import bimpala
from bimpala.envs import ProcGen
from bimpala.probes import Concept
from bimpala.probes.activations import collect
from bimpala.probes.ridge import standardise_

BLOCKS = [f"stage{stage}.block{block}" for stage in range(3) for block in range(2)]


def least_squares(gram, targets, ridge):
    return torch.linalg.solve(gram + len(gram) * ridge * torch.eye(len(gram)), targets)


def logistic(gram, targets, ridge):
    """Newton's method on mean log(1 + exp(−y z·w)) + ridge · |w|², for the a in w = Zᵀa."""
    dual = torch.zeros_like(targets)
    for _ in range(8):
        readings = gram @ dual
        wrong = torch.sigmoid(-targets * readings)
        curvature = wrong * (1 - wrong)
        system = gram + torch.diag(2 * len(gram) * ridge / curvature)
        dual = torch.linalg.solve(system, readings + targets * wrong / curvature)
    return dual


def fits(centred, targets):
    standardised = centred.clone()
    scale = standardise_(standardised)[1]
    plain = centred / centred.square().sum(dim=1).mean().sqrt()
    for inputs, z, unit in (("standardised", standardised, scale), ("only centred", plain, 1)):
        gram = (z @ z.T).double()
        for solver, ridge in ((least_squares, 1e-6), (least_squares, 1e-2), (logistic, 1e-3)):
            yield f"{inputs}, {solver.__name__} {ridge:.0e}", solver(gram, targets, ridge).float() @ z / unit


if __name__ == "__main__":
    args = parser(__doc__).parse_args()
    agent = bimpala.load("maze")
    split = Concept().examples(ProcGen.of(agent), pairs=20 if args.tiny else 1000).split()
    targets = split.targets[:, 0]
    rows = {}
    for activations in collect(agent, split.frames, BLOCKS).values():
        x = activations.flatten(1) - activations[split.train].flatten(1).mean(dim=0)
        difference = targets[split.train].float() @ x[split.train]
        for name, weight in [*fits(x[split.train], targets[split.train]), ("mean difference", difference)]:
            variances = torch.linalg.svdvals(weight.view(activations.shape[1], -1).double()).square()
            shares = (variances / variances.sum()).cumsum(dim=0)
            accuracy = (x[split.test] @ weight * targets[split.test] > 0).float().mean()
            cosine = torch.cosine_similarity(weight, difference, dim=0)
            rows.setdefault(name, []).append(
                [float(n) for n in (accuracy, shares[0], (shares < 0.9).sum() + 1, cosine)]
            )
    print("fit: test accuracy; first component's share; components for 90%; cosine with the mean difference")
    for name, found in rows.items():
        ranges = zip(np.min(found, axis=0), np.max(found, axis=0), strict=True)
        print(f"{name}: {'; '.join(f'{low:.3g} to {high:.3g}' for low, high in ranges)}")
