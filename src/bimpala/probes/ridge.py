"""Ridge regression, solved exactly: the w and b that minimise  mean (z·w + b − y)² + ridge · |w|².

z is an activation, standardised and divided by the root of its length, so that one penalty means the same at every
site. With more features than examples w = Zᵀa, and (ZZᵀ + n · ridge · I) a = y − ȳ is the smaller system.
"""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

RIDGES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
MAX_RIDGE = 1e6
_VARIANCE_FLOOR = 1e-4  # of the mean variance; it keeps the weights of nearly constant features in bounds
_BLOCK = 512


def standardise_(x: Float[Tensor, "example feature"]) -> tuple[Float[Tensor, " feature"], Float[Tensor, " feature"]]:
    """Turn x into z = (x − mean) / scale in place, and return the mean and the scale."""
    first = x[0].clone()  # taken off first, so that a constant feature becomes exactly zero
    offset = x.sub_(first).mean(dim=0)
    x.sub_(offset)
    # In float64: on frames that it never trained on, a bilinear agent's activations can be too large to square.
    variance = sum((rows.double().square().sum(dim=0) for rows in x.split(32)), torch.zeros(1).double()) / len(x)
    scale = ((variance + _VARIANCE_FLOOR * variance.mean()) * x.shape[1]).sqrt().to(x)
    scale[scale == 0] = 1
    x.div_(scale)
    return first + offset, scale


def solve(
    train: Float[Tensor, "train feature"],
    validation: Float[Tensor, "validation feature"],
    targets: Float[Tensor, "problem example output"],
    ridges: Sequence[float],
) -> tuple[Float[Tensor, "problem output feature"], list[float]]:
    """For each problem, the weights for the penalty with the least validation error, and that penalty.

    `targets` lists the training examples and then the validation ones. The bias is the training targets' mean.
    """
    count, (problems, _, outputs) = len(train), targets.shape
    centred = (targets - targets[:, :count].mean(dim=1, keepdim=True)).permute(1, 0, 2).flatten(1)
    known, unseen = centred[:count], centred[count:]
    dual = train.shape[1] > count
    gram = _gram(train if dual else train.T.double())
    right = known if dual else train.T.double() @ known
    predictor = (validation @ train.T if dual else validation).double()

    solutions, diagonal = [], gram.diagonal().clone()
    for ridge in ridges:
        gram.diagonal().copy_(diagonal + count * ridge)
        solutions.append(torch.cholesky_solve(right, torch.linalg.cholesky(gram)))
    errors = torch.stack([predictor @ solution - unseen for solution in solutions]).square().sum(dim=1)
    best = errors.view(-1, problems, outputs).sum(dim=2).argmin(dim=0).tolist()
    chosen = torch.cat([solutions[i].T.chunk(problems)[problem] for problem, i in enumerate(best)]).to(train)
    return (chosen @ train if dual else chosen).view(problems, outputs, -1), [ridges[i] for i in best]


def _gram(rows: Float[Tensor, "row length"]) -> Float[Tensor, "row row"]:
    """rows @ rows.T in float64, at half the cost: each block below the diagonal is computed once and mirrored."""
    gram = torch.empty(len(rows), len(rows), dtype=torch.float64)
    for start in range(0, len(rows), _BLOCK):
        end = start + _BLOCK
        block = rows[start:end] @ rows[:end].T
        gram[start:end, :end], gram[:end, start:end] = block, block.T
    return gram
