"""The command `ablate`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import nn

from bimpala import eigen
from bimpala.analyses.numbers import OPTIONAL, Finding, Numbers
from bimpala.analyses.old_commands import Command
from bimpala.analyses.options import Option, whole
from bimpala.analyses.results import Analysis, save
from bimpala.analyses.subject import Device, Source, Subject
from bimpala.display import Parts, Table, estimate
from bimpala.display.words import CLOSE, term_name
from bimpala.eigen.ablation import ablation_table
from bimpala.eigen.edits import chosen_sites
from bimpala.envs import Evaluation
from bimpala.envs.base import HELD_OUT, Environment
from bimpala.errors import choice
from bimpala.nn import GatedConv2d
from bimpala.results.intervals import Estimate
from bimpala.storage.paths import PathLike

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True, kw_only=True)
class Scores:
    """Means over levels, and their 95% intervals by name. All are None if the agent's logits overflowed."""

    solved: float | None = None
    mean_steps: float | None = None
    intervals: dict[str, tuple[float, float]] | None = None

    @staticmethod
    def of(played: Evaluation | None) -> "Scores":
        if played is None:
            return Scores()
        solved = played.solved
        steps = played.mean_steps
        intervals = {"solved": (solved.low, solved.high), "mean_steps": (steps.low, steps.high)}
        return Scores(solved=solved.mean, mean_steps=steps.mean, intervals=intervals)

    def estimates(self) -> dict[str, Estimate]:
        if self.solved is None or self.mean_steps is None or self.intervals is None:
            return {}
        return {
            "solved": Estimate(self.solved, *self.intervals["solved"]),
            "mean_steps": Estimate(self.mean_steps, *self.intervals["mean_steps"]),
        }

    def cells(self) -> list[str]:
        if not (found := self.estimates()):
            return ["overflows", "overflows"]
        return [estimate(found["solved"], ".3f"), estimate(found["mean_steps"], ".1f")]

    def in_words(self) -> str:
        return "overflows, and cannot play" if self.solved is None else f"solves {self.solved:.1%}"


@dataclass(frozen=True, kw_only=True)
class Row(Scores):
    """Play with the top `keep` terms, and its control with as many random ones."""

    keep: int
    control: Scores | None


@dataclass(frozen=True, kw_only=True)
class Ablated(Numbers):
    """Play for each k, beside the intact agent's and that of `random` actions."""

    COMMAND = "ablate"
    PICTURES = ("ablation",)

    rows: list[Row]
    intact: Scores
    random: Scores | None = field(default=None, metadata=OPTIONAL)
    sites: list[str]
    basis: str
    rank_by: str
    centred: bool
    levels: int
    start_level: int
    max_steps: int
    seed: int
    weights: str
    environment: str | None = None

    def summary(self) -> Parts:
        controlled = self.rows[0].control is not None
        columns = ["k", "solved", "steps", *["random k: solved", "random k: steps"] * controlled]
        rows = [[str(row.keep), *row.cells(), *(row.control.cells() if row.control else [])] for row in self.rows]
        each = f"{'centred ' * self.centred}{self.basis.removesuffix('s')}"
        ranking = self.rank_by.replace("signed", "signed value")
        title = f"The top k {term_name(self.sites)}s of each {each}, ranked by {ranking}"
        rows.append(["intact", *self.intact.cells()])
        if self.random:
            rows.append(["random actions", *self.random.cells()])
        yield Table(title, columns, rows)
        yield f"Edited: {', '.join(self.sites)}."
        levels = f"{self.levels:,} levels from {self.start_level:,}, at most {self.max_steps:,} steps"
        yield f"{levels}; 95% intervals.{' Random terms are drawn anew for each level.' * controlled}"

    def table(self) -> "DataFrame":
        top = {row.keep: row.estimates() for row in self.rows}
        control = {row.keep: row.control.estimates() for row in self.rows if row.control}
        return ablation_table(self.intact.estimates(), top, control)

    def finding(self) -> Finding:
        kind = term_name(self.sites)
        each = self.basis.removesuffix("s")
        intact = self.intact.solved or 0.0
        rows = [row for row in self.rows if each == "action" or row.keep < 2] or self.rows
        enough = [row for row in rows if row.solved is not None and row.solved > intact - CLOSE]
        row = enough[0] if enough else rows[-1]
        control = f"; with {row.keep} drawn at random, it {row.control.in_words()}" if row.control else ""
        lead = "" if enough else "None of the cuts tried keeps its skill. "
        chance = (self.random and self.random.solved) or 0.0
        if intact < chance + 2 * CLOSE:
            lead = "The intact agent solves too little for this test to show anything. "
        sentence = (
            f"{lead}With only the top {row.keep} {kind}{'s' * (row.keep != 1)} of each {each}, the agent "
            f"{row.in_words()}, where intact it solves {intact:.1%} of the levels in {self.max_steps:,} steps{control}."
        )
        if self.random:
            sentence += f" Random actions solve {chance:.1%}."
        notes = [
            f"Cut: {', '.join(self.sites)}. It plays {self.levels:,} levels, for {self.max_steps:,} steps at most."
        ]
        if each == "channel":
            notes.append("A channel has only two eigenfilters, so k = 2 is the intact agent.")
        return Finding(f"Keeping few {kind}s for each {each}", sentence, {"": notes})


def ablate(
    agent: Source,
    *,
    basis: str | None = None,
    keep: Sequence[int] | None = None,
    sites: Sequence[str] | None = None,
    rank_by: str = "size",
    centred: bool = False,
    control: bool = True,
    levels: int = 200,
    start_level: int = HELD_OUT,
    max_steps: int | None = None,
    seed: int = 0,
    game: str | None = None,
    mode: str | None = None,
    env: Environment | None = None,
    into: nn.Module | None = None,
    device: Device = None,
    out: PathLike | None = None,
) -> Analysis[Ablated]:
    """Play the same levels with only the top k eigenfilters of each channel or action, and with k random ones.

    By default the basis is channels if there are convolutions, and an episode of ProcGen has 200 steps.
    The `result` is an `eigen.Ablation`.
    """
    subject = Subject.open(agent, device=device, into=into, game=game, env=env, mode=mode)
    gates = eigen.bilinear_sites(subject.agent)
    convolutions = [site for site in gates if isinstance(subject.agent.get_submodule(site), GatedConv2d)]
    basis = basis or ("channels" if convolutions or sites or not gates else "actions")
    basis = choice("basis", basis, ("channels", "actions"))
    rank_by = choice("ranking", rank_by, ("size", "signed"))
    if not gates:
        chosen_sites(subject.agent, basis, None)  # which says why there are none
    max_steps = subject.old_step_limit(200) if max_steps is None else max_steps
    groups = {"all": convolutions, "last": convolutions[-1:], **{site: [site] for site in gates}}
    names = [sites] if isinstance(sites, str) else sites
    edited = names and [site for name in names for site in groups[choice("site", name, groups)]]
    settings: dict = {"levels": levels, "start_level": start_level, "max_steps": max_steps, "seed": seed}
    cut = chosen_sites(subject.agent, basis, edited)
    where = next((name for name, group in groups.items() if group == cut), "+".join(cut))
    words = [basis == "channels" and where, rank_by != "size" and rank_by, centred and "centred"]
    outputs = subject.reserve(Ablated, subject.folder(out, "ablate", basis, *words))
    ranking: dict = {"basis": basis, "rank_by": rank_by, "centred": centred}
    study = eigen.ablate(
        subject.agent, keep=keep, sites=edited, control=control, env=subject.env, **ranking, **settings
    )

    controls = [Scores.of(each) for each in study.control]
    rows = [
        Row(keep=k, **vars(Scores.of(top)), control=controls[i] if controls else None)
        for i, (k, top) in enumerate(zip(study.keep, study.top, strict=True))
    ]
    numbers = Ablated(
        rows=rows,
        intact=Scores.of(study.intact),
        random=Scores.of(study.random),
        sites=list(study.sites),
        **ranking,
        **settings,
        weights=subject.weights,
        environment=subject.task,
    )
    return save(numbers, outputs, study, {"ablation": study.plot})


COMMAND = Command(
    ablate,
    Ablated,
    {
        "--basis": Option("channels or actions (default: channels, if the agent has convolutions)"),
        "--max_steps": Option("steps allowed a level (default: 200 in ProcGen, and else its own timeout)", whole),
        "--keep": Option("default: 0 1 2 for channels, 1 2 4 8 32 for actions", whole, nargs="+", metavar="K"),
        "--sites": Option("gates by name, last (conv layer) or all (conv layers, the default)", nargs="+"),
        "--rank_by": Option("size, or signed: the most positive first"),
        "--no_control": Option("do not also play with k random terms", dest="control", const=False),
    },
)
