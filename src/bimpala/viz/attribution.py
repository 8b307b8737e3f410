"""Figures of an attribution: the training frames behind it, and when in training it formed."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from bimpala.dual import Attribution, Sample
from bimpala.envs import ProcGen
from bimpala.envs.actions import ACTION_NAMES, action_names
from bimpala.envs.base import Frame
from bimpala.errors import InputError
from bimpala.viz.style import MAIN, NEGATIVE, NEUTRAL, POSITIVE, SIGNED, grid, pale, show_frame


def action_name(answer: Attribution, action: int, game: str | None = None) -> str:
    """What an action does. `game` names those of a run whose environment is not ProcGen's own class."""
    names = answer.actions or (action_names(len(ACTION_NAMES), ProcGen(game)) if game else ())
    return names[action] if names else str(action)


def plot_samples(answer: Attribution, query: Frame | None = None, *, game: str | None = None, count: int = 6) -> Figure:
    """The query's frame beside the training frames of highest score, lowest score and highest raw attention.

    Args:
        answer: From `dual.attribute`.
        query: The frame that was asked about.
        game: The ProcGen game that names the actions, if the answer does not.
        count: How many frames to show in each row.
    """
    lists = {"raised it": answer.supporting, "lowered it": answer.opposing, "most attended": answer.attended}
    rows = {name: samples[:count] for name, samples in lists.items() if samples or name == "raised it"}
    figure, axes = grid(len(rows), 1 + max(1, *map(len, rows.values())), (1.75, 2.4))
    for axis in axes.flat:
        axis.set_axis_off()
    for (name, samples), colour, row in zip(rows.items(), (POSITIVE, NEGATIVE, NEUTRAL), axes, strict=False):
        row[1].text(-0.04, 0.5, name, color=colour, rotation=90, ha="right", va="center", transform=row[1].transAxes)
        for axis, sample in zip(row[1:], samples, strict=False):
            _show_sample(axis, answer, sample, game, by_attention=name == "most attended")
    if query is not None:
        show_frame(axes[0, 0], query, "the query", answer.geometry, answer.inputs)
    summary = f"output {answer.output:.4g}\nbase {answer.base:.4g}\nattributed {answer.attributed:.4g}"
    if query is None or len(rows) > 1:
        free = axes[int(query is not None), 0]
        free.text(0.05, 0.5, f"{summary}\nresidual {answer.residual:.0e}", va="center", fontsize=9)
    figure.suptitle(f"The training frames behind {answer.label}", parse_math=False)
    return figure


def _show_sample(axis: Axes, answer: Attribution, sample: Sample, game: str | None, by_attention: bool) -> None:
    title = f"attention {sample.attention:+.1f}σ" if by_attention else f"score {sample.score:+.3g}"
    if sample.action is not None:
        title += f"\n{action_name(answer, sample.action, game)}"
    if sample.advantage is not None:
        title += f", advantage {sample.advantage:+.1f}"
    if sample.level is not None:
        title += f"\nlevel {sample.level}"
    title += f"\n{'env. step' if answer.coverage.unit == 'environment steps' else 'sample'} {sample.id:,}"
    frame = np.full((64, 64, 3), 235, np.uint8) if sample.frame is None else sample.frame
    if sample.shown is not None and sample.where is None:  # a map lies over the frame, and not over a rendering
        frame = sample.shown
    # Pale and grey, so that a map shows on it.
    show_frame(axis, frame if sample.where is None else pale(frame), title, answer.geometry, answer.inputs)
    if sample.where is not None and answer.geometry.placed and (limit := np.abs(sample.where).max()):
        extent = answer.geometry.extent(sample.where.shape)
        options = {"vmin": -limit, "vmax": limit, "alpha": 0.6 * np.abs(sample.where) / limit}
        axis.set_autoscale_on(False)
        axis.imshow(sample.where, SIGNED, extent=extent, interpolation="nearest", **options)


def plot_attention(answers: Mapping[str, Attribution]) -> Figure:
    """Raw attention, cosine similarity and scores, by action and by time.

    Args:
        answers: Each is made with `maps=True`, and gets a row under its name.
    """
    figure, axes = grid(len(answers), 3, (4.2, 2.2))
    for (name, answer), row in zip(answers.items(), axes, strict=True):
        if (found := answer.attention_map) is None:
            raise InputError("this answer has no attention map: ask a PPO run, with maps=True")
        limit = np.abs(found.score).max() or 1
        panels: dict[str, tuple[np.ndarray, dict]] = {
            "mean raw attention": (found.attention, {}),
            "mean cosine similarity": (found.cosine, {}),
            f"scores for {answer.label}": (found.score, {"cmap": SIGNED, "vmin": -limit, "vmax": limit}),
        }
        for axis, (title, (values, colours)) in zip(row, panels.items(), strict=True):
            figure.colorbar(axis.pcolormesh(found.edges, np.arange(len(values) + 1) - 0.5, values, **colours), ax=axis)
            axis.set_yticks(range(len(values)), found.actions, fontsize=8)
            axis.invert_yaxis()
            _time_axis(axis, answer, f"{name}: {title}")
        row[0].set_ylabel("action in training")
    return figure


def plot_timeline(answer: Attribution) -> Figure:
    """The quantity over training, as the scores add up and as measured; attention over training; and by layer.

    Args:
        answer: From `dual.attribute`.
    """
    timeline = answer.timeline
    layers = answer.totals["layer"]
    figure, axes = grid(1, 1 + (timeline.attention is not None) + (len(layers) > 1), (4.6, 3.2))
    growth, *others = axes[0]
    growth.plot(timeline.edges, answer.base + np.r_[0, timeline.score.cumsum()], color=MAIN, label="start + scores")
    growth.plot(timeline.measured_at, timeline.measured, "o", ms=3, color=NEUTRAL, label="from stored weights")
    growth.legend(frameon=False, fontsize=8)
    _time_axis(growth, answer, "How it formed")
    if timeline.attention is not None and timeline.attention_spread is not None:
        axis = others.pop(0)
        middles = (timeline.edges[1:] + timeline.edges[:-1]) / 2
        low, high = (timeline.attention + sign * timeline.attention_spread for sign in (-1, 1))
        axis.plot(middles, timeline.attention, color=MAIN)
        axis.fill_between(middles, low, high, color=MAIN, alpha=0.15, lw=0)
        if high.max() > 10 * (usual := np.median(np.abs(high))) > 0:  # bilinear activations can spike a thousandfold
            axis.set_yscale("symlog", linthresh=usual)
        _time_axis(axis, answer, "Raw attention on the samples, mean ± σ")
    for axis in others:
        _bars(axis, [str(name) for name in layers], list(layers.values()))
    figure.suptitle(f"Over training: {answer.label}", parse_math=False)
    return figure


def _time_axis(axis: Axes, answer: Attribution, title: str) -> None:
    axis.set_title(title, fontsize=10, parse_math=False)
    axis.set_xlabel(answer.coverage.unit)
    axis.xaxis.set_major_formatter(EngFormatter(sep=""))


def _bars(axis: Axes, names: Sequence[str], totals: Sequence[float]) -> None:
    axis.barh(names, totals, color=[POSITIVE if total > 0 else NEGATIVE for total in totals])
    axis.invert_yaxis()
    axis.tick_params(axis="y", labelsize=8)
    axis.set_title("Scores by layer", fontsize=10)
