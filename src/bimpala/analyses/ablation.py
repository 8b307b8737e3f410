"""The command `ablate`."""

from collections.abc import Sequence

from torch import nn

from bimpala import eigen
from bimpala.analyses.results import Analysis, save, scores
from bimpala.analyses.subject import Device, Source, Subject
from bimpala.eigen.edits import chosen_sites
from bimpala.envs.base import HELD_OUT, Environment
from bimpala.errors import choice
from bimpala.nn import GatedConv2d
from bimpala.paths import PathLike, as_path
from bimpala.viz.ablation import plot_ablation

MEASURES = ("solved", "mean_steps")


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
    env: Environment | None = None,
    into: nn.Module | None = None,
    device: Device = None,
    out: PathLike | None = None,
) -> Analysis:
    """Play the same levels with only the top k eigenfilters of each channel or action, and with k random ones.

    By default the basis is channels if there are convolutions, and an episode of ProcGen has 200 steps.
    The `result` is an `eigen.Ablation`.
    """
    subject = Subject.open(agent, device, into, game, env)
    gates = eigen.bilinear_sites(subject.agent)
    convolutions = [site for site in gates if isinstance(subject.agent.get_submodule(site), GatedConv2d)]
    basis = basis or ("channels" if convolutions or sites or not gates else "actions")
    if not gates:
        chosen_sites(subject.agent, basis.strip().lower(), None)  # which says why there are none
    max_steps = subject.step_limit(200) if max_steps is None else max_steps
    groups = {"all": convolutions, "last": convolutions[-1:], **{site: [site] for site in gates}}
    names = [sites] if isinstance(sites, str) else sites
    edited = names and [site for name in names for site in groups[choice("site", name, groups)]]
    settings: dict = {"levels": levels, "start_level": start_level, "max_steps": max_steps, "seed": seed}
    if out is not None:
        subject.reserve(as_path(out))
    ranking: dict = {"basis": basis, "rank_by": rank_by, "centred": centred}
    study = eigen.ablate(
        subject.agent, keep=keep, sites=edited, control=control, env=subject.env, **ranking, **settings
    )

    controls: list = [scores(each, *MEASURES) for each in study.control] or [None] * len(study.keep)
    rows = zip(study.keep, study.top, controls, strict=True)
    data = {
        "rows": [{"keep": k, **scores(top, *MEASURES), "control": random} for k, top, random in rows],
        "intact": scores(study.intact, *MEASURES),
        **{name: getattr(study, name) for name in ("sites", *ranking)},
        **settings,
        "weights": subject.weights,
        "environment": subject.task,
    }
    where = next((name for name, group in groups.items() if tuple(group) == study.sites), "+".join(study.sites))
    words = [study.basis == "channels" and where, study.rank_by != "size" and study.rank_by, centred and "centred"]
    folder = subject.folder(out, "ablate", study.basis, *words)
    return save("ablate", folder, data, study, {"ablation": lambda: plot_ablation(study)})
