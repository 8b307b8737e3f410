"""A diagnosis in one figure: where it fails, when that arose, and from what."""

import textwrap
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from bimpala.viz.style import CONTROL, MAIN, NEGATIVE, NEUTRAL, PALETTE, POSITIVE, grid

if TYPE_CHECKING:
    from bimpala.diagnosis import Diagnosis


def plot_diagnosis(found: "Diagnosis") -> Figure:
    """A panel for each of what goes wrong, its course, its evidence and the trial, where the diagnosis has them.

    Args:
        found: From `analyses.diagnose(run).result`.
    """
    has = {
        _where: found.symptom is None or found.symptom.is_action,
        _when: found.timing is not None,
        _account: bool(found.causes or found.account),
        _lack: found.lack is not None and not found.causes,
        _trial: found.trial is not None,
    }
    panels = [panel for panel, present in has.items() if present]
    rows, columns = (2, 2) if len(panels) == 4 else (1, len(panels))
    figure, axes = grid(rows, columns, (4.6, 3.1))
    for panel, axis in zip(panels, axes.flat, strict=True):
        panel(axis, found)
        axis.tick_params(labelsize=9)
    verdict = " ".join(str(next(found.summary())).split())
    figure.suptitle(textwrap.fill(verdict, 48 * columns), parse_math=False, fontsize=11)
    return figure


def _bars(axis: Axes, title: str, bars: list[tuple[str, float, str]], spec: str) -> None:
    names, values, colours = zip(*bars, strict=True)
    drawn = axis.barh(range(len(bars)), values, 0.6, color=colours)
    axis.bar_label(drawn, [format(value, spec) for value in values], padding=3, fontsize=9)
    axis.set_yticks(range(len(bars)), [textwrap.fill(name, 24) for name in names], parse_math=False)
    axis.invert_yaxis()
    axis.margins(x=0.3)
    axis.set_xticks([])
    axis.spines["bottom"].set_visible(False)
    axis.set_title(title, fontsize=10, parse_math=False)


def _where(axis: Axes, found: "Diagnosis") -> None:
    if symptom := found.symptom:
        bars = [("all steps", symptom.value, MAIN)]
        if symptom.where:
            bars += [(symptom.where, symptom.there or 0, MAIN), ("the rest", symptom.elsewhere or 0, NEUTRAL)]
        _bars(axis, f"Steps in which it takes action {symptom.name}", bars, ".0%")
        return
    bars = [(each.where, each.failed / each.levels, MAIN) for each in found.failures if each.where]
    bars += [("all levels", found.failed, MAIN), ("all levels, with random actions", found.failed_at_random, NEUTRAL)]
    _bars(axis, "Test levels that it fails", bars, ".1%")


def _when(axis: Axes, found: "Diagnosis") -> None:
    assert found.timing is not None
    training, agents = found.timing.training, found.timing.agents
    axis.plot(training.steps, training.solved, color=NEUTRAL, label="share of training episodes solved")
    if agents:
        label = f"share of test levels solved{', in the worst kind' if found.worst.where else ''}"
        axis.plot(agents.steps, agents.solved, "o-", color=MAIN, markersize=4, label=label)
    accounts = [cause.account for cause in found.causes] if found.account is None else [found.account]
    for number, account in enumerate(accounts, 1):
        label = f"habit {number}" if len(accounts) > 1 else "the habit"
        label += "" if found.symptom and not found.symptom.is_action else " (a probability)"
        axis.plot(account.steps, account.values, color=PALETTE[number], label=label)
    axis.update_datalim([(0, 0), (0, 1)])
    axis.xaxis.set_major_formatter(EngFormatter(sep=""))
    axis.set_xlabel("environment steps", fontsize=9)
    axis.set_title("In the course of training", fontsize=10)
    axis.legend(frameon=False, fontsize=8, loc="upper center", bbox_to_anchor=(0.5, -0.22))


def _account(axis: Axes, found: "Diagnosis") -> None:
    parts = []
    for number, account in enumerate([cause.account for cause in found.causes] or [found.account], 1):
        assert account is not None
        noun = "rewards" if account.of_rewards else "steps"
        if len(found.causes) > 1:
            rest = account.change - account.suspected
            parts += [(f"habit {number}: those {noun}", account.suspected), (f"habit {number}: all else", rest)]
            continue
        parts += [(f"those {noun}", account.suspected)] if found.causes else []
        parts += [(f"{noun} for solving", account.solving), (f"other {noun}", account.other)]
        parts += [("the critic, and other terms of the loss", account.rest)] if account.of_rewards else []
    bars = [(name, part, POSITIVE if part > 0 else NEGATIVE) for name, part in parts]
    _bars(axis, "The parts of the habit's change", bars, "+.2f")
    axis.use_sticky_edges = False
    axis.axvline(0, color=NEUTRAL, lw=0.6)


def _lack(axis: Axes, found: "Diagnosis") -> None:
    assert found.lack is not None
    bars = [("of training's episodes", found.lack.met / found.lack.episodes, NEUTRAL)]
    if found.lack.failures is not None:
        bars.append(("of the test's failures", found.lack.failures, MAIN))
    _bars(axis, textwrap.fill(f"Levels where {found.lack.kind}", 40), bars, ".1%")


def _trial(axis: Axes, found: "Diagnosis") -> None:
    trial = found.trial
    assert trial is not None
    for place, (values, colour) in enumerate([(trial.control, CONTROL), (trial.remedy, MAIN)]):
        axis.bar(place, np.mean(values), 0.6, color=colour)
        axis.plot([place] * len(values), values, "o", color="black", markersize=3, clip_on=False)
    axis.set_xticks([0, 1], ["without the remedy", "with it"])
    if found.symptom is None or found.symptom.is_action:
        axis.yaxis.set_major_formatter(PercentFormatter(1))
    measure = "levels failed" if found.symptom is None else f"{'action ' * found.symptom.is_action}{trial.measure}"
    axis.set_title(f"The trial: {measure}, with a dot for each seed", fontsize=10, parse_math=False)
