"""The command `explain`."""

from collections.abc import Sequence
from typing import Any

from bimpala import probes
from bimpala.analyses.analysis import Analysis
from bimpala.analyses.commands.probe import refuse_beside
from bimpala.analyses.subject import Source, Subject
from bimpala.envs import ProcGen
from bimpala.errors import InputError, choice, integer
from bimpala.nn.sites import Network
from bimpala.probes import Concept, Explanation, Probe
from bimpala.probes.causal import MIN_PAIRS
from bimpala.probes.concepts import CONCEPTS, PAIRS, default_concept, environment
from bimpala.probes.explanation import check_settings
from bimpala.probes.protocol import RANKINGS, check_probe, writer_of, writers
from bimpala.storage.paths import PathLike
from bimpala.storage.tensors import fingerprint

_MAX_LEVELS = 5_000
_USUAL_SITE = "stage0.block1"


def explain(
    agent: Source,
    *,
    concept: str | None = None,
    cell: tuple[int, int] | None = None,
    pairs: int | None = None,
    site: str | None = None,
    probe: PathLike | None = None,
    label: str | None = None,
    remove: int = 8,
    rank_by: str = "contribution",
    patch: Sequence[str] | None = None,
    strength: float | None = None,
    levels: int = 100,
    max_steps: int | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    **options: Any,
) -> Analysis[Explanation]:
    """Split a probe into the eigenfilters of the gate before it, and test by intervention whether the agent uses it.

    Args:
        agent: A bilinear agent: a bundled name (maze), a run folder, a checkpoint, an agent file or a state dict.
        concept: In the maze, cheese_at (the default), mouse_at, next_move or distance. In heist, keys_held (the
            default), next_target or gem_quadrant.
        cell: For cheese_at and mouse_at: the column from the left and the row from the bottom, counted from 0. By
            default 8 14, or the like of it in smaller mazes.
        pairs: How many levels to fit the probe on. By default, 2,000.
        site: Where to probe: a block, a gate, a stage or fc. By default stage0.block1, or else the first gate.
        probe: A saved probe, in place of --concept, --cell, --pairs and --site.
        label: For a concept with classes, the one to explain.
        remove: How many eigenfilters to remove.
        rank_by: Which ones: the first by contribution, or by importance.
        patch: Sites to patch whole. By default, the gate before the probe.
        strength: For cheese_at, a factor on the steering vectors. By default, 1.
        levels: How many levels to test on. As many others rank the eigenfilters.
        max_steps: The steps that each level is allowed. By default, as in the run's own tests, or else the game's
            timeout.
        seed: For the levels, the actions and the random controls.
        out: A folder for the result. By default, one among the agent's analyses.
        options: How to load the agent: `at`, `game`, `mode`, `env`, `into` and `device`, as for `Subject.open`.
    """
    subject = Subject.open(agent, **options)
    network = subject.agent
    env = environment(network, subject.given_env)
    if probe is None:
        fitted = None
        question = Concept(concept or default_concept(env), cell=cell, env=env)
        site = choice("site", site or _usual_site(network), network.sites)
        settings = question.source(env, PAIRS if pairs is None else pairs)
    else:
        refuse_beside("probe", {"concept": concept, "cell": cell, "pairs": pairs, "site": site})
        fitted = _saved_probe(probe, network, env)
        question = Concept(fitted.source["concept"], cell=fitted.source.get("cell"))
        site = fitted.site
        settings = question.source(env, fitted.source["pairs"]) | {"probe_weights": fingerprint(fitted.state_dict())}

    writer_of(network, site, network.usual_frames())
    label = question.choose_label(label)
    levels = integer("levels", levels, MIN_PAIRS, _MAX_LEVELS)
    max_steps = subject.step_limit(max_steps)
    rank_by = choice("ranking", rank_by, RANKINGS)
    patch = [patch] if isinstance(patch, str) else patch
    tests: dict[str, Any] = {"k": remove, "by": rank_by, "patch_sites": patch, "strength": strength}
    check_settings(network, steered=question.name == "cheese_at", **tests)
    settings |= {"site": site, "label": label, "remove": remove, "rank_by": rank_by, "patch": patch, "seed": seed}
    settings |= {"strength": 1.0 if strength is None else strength, "levels": levels, "max_steps": max_steps}
    destination = subject.destination(["explain", *question.words, label, site], settings, out)

    examples = None
    if fitted is None:
        examples = question.examples(env, pairs=settings["pairs"], seed=seed)
        fitted = probes.fit_probe(network, examples, site, seed=seed)
    elif not env.backgrounds:  # its mazes can recur, so they are drawn again, to be left out of the tests
        examples = question.examples(env, pairs=settings["pairs"], seed=fitted.source["seed"])
    contrasts = question.contrasts(env, pairs=2 * levels, label=label, unlike=examples, seed=seed)
    return destination.save(
        probes.explain(network, fitted, contrasts, label=label, max_steps=max_steps, seed=seed, **tests)
    )


def _usual_site(network: Network) -> str:
    written = list(writers(network, network.usual_frames()))
    return _USUAL_SITE if _USUAL_SITE in written else (written or network.sites)[0]


def _saved_probe(file: PathLike, network: Network, env: ProcGen) -> Probe:
    fitted = Probe.load(file)
    check_probe(network, fitted)
    if fitted.source.get("concept") not in CONCEPTS:
        raise InputError(f"{file} was not fitted to a built-in concept: explain it with bimpala.probes.explain")
    if fitted.source.get("mode") != env.mode:
        raise InputError(f"{file} was fitted in {fitted.source.get('mode')} mode, and the tests would be in {env.mode}")
    return fitted
