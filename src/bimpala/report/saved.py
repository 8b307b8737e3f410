"""Saved analyses: those that belong to these weights, as tables and pictures, and the commands for the others."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bimpala.errors import InputError, first_line
from bimpala.files import RESULT_FORMAT, check_format, fingerprint
from bimpala.intervals import Estimate
from bimpala.nn import Agent
from bimpala.probes.table import SCORES

MAX_BYTES = 50_000_000  # of all the saved analyses in one page
_PNG = b"\x89PNG\r\n\x1a\n"
_PICTURES = {
    "probe": ("scores",),
    "decompose": ("spectra", "activations", "top_frames", "filters", "connections"),
    "ablate": ("ablation",),
    "explain": ("interventions", "policy", "activations", "singular_values", "spectra", "ranking"),
}

Result = Mapping[str, Any]
#: A sentence, then a table whose first row is its heading.
Summary = tuple[str, list[list[str]]]


@dataclass(frozen=True)
class Analysis:
    """What one command saved. `name` is its folder's, and `kind` the command, with the basis for an ablation."""

    name: str
    kind: str
    sentence: str
    table: list[list[str]]
    pictures: dict[str, bytes]


def read_analyses(folder: Path, agent: Agent) -> tuple[list[Analysis], dict[str, str]]:
    """The analyses of this agent, and for each of the others, why it is left out."""
    weights, analyses, skipped, room = fingerprint(agent.state_dict()), [], {}, MAX_BYTES
    for file in sorted(folder.glob("*/result.json")):
        name = file.parent.name
        if (command := name.partition("-")[0]) not in _PICTURES:
            continue
        try:
            images = [path for stem in _PICTURES[command] if (path := file.with_name(f"{stem}.png")).is_file()]
            if (size := sum(path.stat().st_size for path in (file, *images))) > room:
                raise InputError(f"a page holds at most {MAX_BYTES:,} bytes of saved analyses")
            analyses.append(_read(file, command, images, weights))
            room -= size
        except InputError as error:
            skipped[name] = str(error)
        except (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            skipped[name] = f"it is damaged ({type(error).__name__}: {first_line(error)})"
    return analyses, skipped


def missing(agent: Agent, analyses: Sequence[Analysis]) -> dict[str, list[str]]:
    """For each kind of analysis that applies to this agent and is not there, its command and options."""
    maze, bilinear = agent.origin.game == "maze", agent.options["gate"] == "bilinear"
    wanted = {
        "probe": (maze, ["probe"]),
        "decompose": (bilinear, ["decompose", "--action", "up", "--centred"]),
        "ablate actions": (bilinear, ["ablate", "--basis", "actions"]),
        "ablate channels": (bilinear, ["ablate", "--basis", "channels"]),
        "explain": (maze and bilinear, ["explain"]),
    }
    there = {analysis.kind for analysis in analyses}
    return {kind: words for kind, (applies, words) in wanted.items() if applies and kind not in there}


def _read(file: Path, command: str, images: Sequence[Path], weights: str) -> Analysis:
    result = json.loads(file.read_bytes())
    check_format(Path(file.name), "result", result.get("format"), RESULT_FORMAT)
    if result["weights"] != weights:
        raise InputError("it was made from other weights")
    pictures = {path.stem: path.read_bytes() for path in images}
    if not all(content.startswith(_PNG) for content in pictures.values()):
        raise ValueError("a picture is not a PNG")
    kind = f"ablate {result['basis']}" if command == "ablate" else command
    return Analysis(file.parent.name, kind, *_SUMMARIES[command](result), pictures)


def _number(value: float | None, spec: str) -> str:
    return "–" if value is None else format(value, spec)


def _estimate(parts: Sequence[float | None], spec: str) -> str:
    mean, low, high = parts
    return _number(mean, spec) if mean is None or low is None or high is None else f"{Estimate(mean, low, high):{spec}}"


def _concept(result: Result) -> str:
    cell = f" {tuple(result['cell'])}" if result.get("cell") else ""
    return f"{result.get('concept') or 'labels from a file'}{cell}"


def _probe(result: Result) -> Summary:
    sites = result["sites"]
    first: dict[str, Any] = next(iter(sites.values()), {})
    scores, controls = [name for name in first if name in SCORES], list(first["controls"])
    rows = [
        [
            site,
            *(_number(x, ".3f") for x in (*map(own.get, scores), *(own["controls"][c][scores[0]] for c in controls))),
        ]
        for site, own in sites.items()
    ]
    heading = ["site", *map(SCORES.__getitem__, scores), *(f"{SCORES[scores[0]]}: {name}" for name in controls)]
    return f"{_concept(result)}, on {result['split']['test']:,} frames of held-out levels.", [heading, *rows]


def _decompose(result: Result) -> Summary:
    chance = result["random_effective_ranks"]
    return (
        f"{result['site']}, {result['direction']}: rank {result['rank']}, effective rank "
        f"{result['effective_rank']:.1f}, against {min(chance):.1f} to {max(chance):.1f} for random directions. "
        f"The eigenfilters rebuild the layer to {result['residual']:.0e}.",
        [],
    )


def _ablate(result: Result) -> Summary:
    def cells(scores: Result | None) -> list[str]:
        if scores is None or scores["solved"] is None:
            return ["–" if scores is None else "overflows"] * 2
        specs = {"solved": ".3f", "mean_steps": ".1f"}
        return [_estimate([scores[name], *scores["intervals"][name]], spec) for name, spec in specs.items()]

    rows = [[str(row["keep"]), *cells(row), *cells(row["control"])] for row in result["rows"]]
    heading = ["k", "solved", "steps", "random k: solved", "random k: steps"]
    each = f"{'centred ' * result['centred']}{result['basis'].removesuffix('s')}"
    return (
        f"The top k of each {each}, ranked by {result['rank_by'].replace('signed', 'signed value')}, in "
        f"{', '.join(result['sites'])}. {result['levels']:,} levels, at most {result['max_steps']:,} steps each.",
        [heading, *rows, ["intact", *cells(result["intact"]), "", ""]],
    )


def _explain(result: Result) -> Summary:
    rows = [
        [
            f"{test['intervention']}: {test['target']}",
            test["verdict"],
            test["measure"],
            *(_number(test[name]["mean"], ".3f") for name in ("baseline", "treated", "control")),
            _estimate([test["excess"][end] for end in ("mean", "low", "high")], ".3f"),
        ]
        for test in result["interventions"]
    ]
    label = f" = {result['label']}" if result["label"] else ""
    return (
        f"The probe for {_concept(result)}{label} at {result['site']}, read as eigenfilters of {result['gate']} "
        f"(residual {result['residual']:.0e}) and tested on {result['levels']:,} levels.",
        [["intervention", "verdict", "measure", "before", "after", "random", "beyond random"], *rows],
    )


_SUMMARIES: dict[str, Callable[[Result], Summary]] = {
    "probe": _probe,
    "decompose": _decompose,
    "ablate": _ablate,
    "explain": _explain,
}
