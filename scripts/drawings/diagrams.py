"""The paper's two diagrams, drawn from a real agent: its layers, and how two kernels make a quadratic form."""

import torch
from matplotlib.figure import Figure

from bimpala import eigen
from bimpala.eigen.layers import factors, find_gate
from bimpala.nn import Agent
from bimpala.viz.style import MAIN, NEUTRAL, SIGNED, grid


def plot_architecture(agent: Agent) -> Figure:
    """A box for each layer, with the shape of its output. The gated ones are red (Figure 1)."""
    with torch.no_grad():
        cache = agent.run_with_cache(torch.zeros(1, 64, 64, 3, dtype=torch.uint8))[1]
    kind, pool = agent.options["gate"], f"{agent.options['pool']} pool"
    places = {"stem": (0, 0)}
    for i in range(3):  # down, up and down again
        for j, part in enumerate(("pool", "block0", "block1")):
            places[f"stage{i}.{part}"] = (i + 1, j - 2 if i == 1 else -j)
    places |= {"fc": (4, -2), "logits": (5, -1), "value": (5, -2)}
    formulas = {"stem": "convolution", "pool": pool, "fc": f"{kind} gate", "logits": "linear", "value": "linear"}
    figure, ((axis,),) = grid(1, 1, (11.5, 3.8))
    previous = None
    for site, place in places.items():
        shape = " × ".join(map(str, cache[site].shape[1:] or [1]))
        formula = formulas.get(site.rpartition(".")[2], f"x + {kind} gate(x)")
        words = f"{site}\n{'unchanged' if site == 'stage0.pool' and agent.geometry.stride > 1 else formula}\n{shape}"
        colour = MAIN if "block" in site or site == "fc" else NEUTRAL
        frame = {"boxstyle": "round,pad=0.5", "facecolor": "white", "edgecolor": colour}
        box = axis.text(*place, words, ha="center", va="center", fontsize=9, bbox=frame)
        if previous is not None:
            ends = {"patchA": previous.get_bbox_patch(), "patchB": box.get_bbox_patch()}
            axis.annotate("", place, previous.get_position(), arrowprops={"arrowstyle": "->", **ends})
        previous = previous if site == "logits" else box  # both heads read fc
    axis.set(xlim=(-0.5, 5.5), ylim=(-2.5, 0.5))
    axis.set_axis_off()
    return figure


def plot_derivation(agent: Agent, site: str, channel: int) -> Figure:
    """One channel's two kernels, their outer product, its symmetric part, and that part's eigenfilters (Figure 2)."""
    layer, spectrum = factors(find_gate(agent, site)[1]), eigen.decompose(agent, site, channel)
    left, right = layer.left[channel], layer.right[channel]
    product, values = torch.outer(left, right), " and ".join(f"{value:+.2f}" for value in spectrum.values)
    panels = {
        "the kernels l and r, flattened:\noutput = (l·x)(r·x)": torch.stack([left, right]),
        "their outer product:\noutput = xᵀ(l rᵀ)x": product,
        "its symmetric part Q:\noutput = xᵀQx": (product + product.T) / 2,
        f"Q's eigenfilters, λ = {values}:\noutput = Σ λ(f·x)²": spectrum.filters.flatten(1),
    }
    figure, (axes,) = grid(1, len(panels), (3, 3.9))
    for axis, (title, matrix) in zip(axes, panels.items(), strict=True):
        limit = float(matrix.abs().quantile(0.99))
        aspect = 1 if matrix.shape == product.shape else len(left) / 8
        axis.imshow(matrix, SIGNED, vmin=-limit, vmax=limit, aspect=aspect, interpolation="nearest")
        axis.set_title(title, fontsize=9)
        axis.set_axis_off()
    figure.suptitle(f"{site}, channel {channel}, on an input patch x of {len(left)} numbers", fontsize=11)
    return figure
