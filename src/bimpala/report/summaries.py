"""An analysis as tables and sentences. They come from its saved data, so the terminal and the page say the same."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import mean
from typing import TYPE_CHECKING, Any, NamedTuple

from bimpala.words import MEASURES, SCORES, VERDICTS, intervention_name

if TYPE_CHECKING:
    from bimpala.analyses.results import Analysis

Data = Mapping[str, Any]
_SCORED_ON = {
    "held_out": "A score is the mean return on held-out levels, under the game's own timeout unless a limit is named.",
    "training": "A score is the training return, averaged over the iterations in the last tenth of the steps.",
}


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]


Parts = Iterator[Table | str]


def summarise(analysis: "Analysis") -> list[Table | str]:
    """What the analysis's command prints."""
    return list(_SUMMARIES[analysis.command](analysis.data))


def number(value: float | None, spec: str) -> str:
    return "–" if value is None else format(value, spec)


def estimate(parts: Data | Sequence[float | None] | None, spec: str) -> str:
    """A mean, and its interval if it has one."""
    centre, low, high = parts.values() if isinstance(parts, Mapping) else parts or [None] * 3
    return number(centre, spec) + ("" if None in (centre, low, high) else f" [{low:{spec}}, {high:{spec}}]")


def played(scores: Data, name: str, spec: str) -> str:
    return estimate([scores[name], *scores["intervals"][name]], spec)


def concept(data: Data) -> str:
    cell = f" {tuple(data['cell'])}" if data.get("cell") else ""
    label = f" = {data['label']}" if data.get("label") else ""
    return f"{data.get('concept') or data.get('examples') or 'your labels'}{cell}{label}"


def _evaluate(data: Data) -> Parts:
    limit = "" if data["max_steps"] is None else f", at most {data['max_steps']:,} steps"
    title = f"{data.get('task', data['game'])}, {data['levels']:,} levels from {data['start_level']:,}{limit}"
    players = {"agent": data} | ({"random actions": data["random"]} if "random" in data else {})
    rows = [
        (data.get(f"{name}_name", name), *(played(each, name, ".3f") for each in players.values()))
        for name in data["intervals"]
    ]
    yield Table(title, ("mean [95% interval]", *players), rows)


def _attribute(data: Data) -> Parts:
    yield from [f"All the scores, by {data['by']}, are in {data['table']}\n"] if data.get("table") else []
    for query in data["queries"]:
        yield from _answer(query, data)
        if check := query["verification"]:
            rows = [("highest score", check["top"]), ("highest score, as the scores predict", check["predicted"])]
            rows += [] if check["attention"] is None else [("highest raw attention", check["attention"])]
            rows += [(f"random, trial {i + 1}", change) for i, change in enumerate(check["random"])]
            title = f"Trained again on the same experience, without {check['dropped']:,} samples"
            yield Table(title, ("dropped", "change"), [(name, number(change, "+.4g")) for name, change in rows])
        yield ""


def _answer(query: Data, data: Data) -> Parts:
    def named(action: int | str) -> str:
        return query["actions"][int(action)] if query.get("actions") else str(action)

    def row(sample: Data) -> Sequence[object]:
        scores = [f"{sample['id']:,}", number(sample["score"], "+.4g"), number(sample["attention"], "+.1f")]
        if sample["action"] is None:
            return scores
        return [*scores, sample["level"], sample["step"], named(sample["action"]), f"{sample['advantage']:+.2f}"]

    terms = ["output", "base", "attributed", *["unattributed"] * bool(query.get("unattributed"))]
    numbers = [*(number(query[name], "+.6g") for name in terms), number(query["residual"], ".1e")]
    yield Table(f"{query['label']} {query['query']}".strip(), (*terms, "relative residual"), [numbers])
    columns = ("environment step", "score", "attention (σ)", "level", "episode step", "action", "advantage")
    if data["settings"].get("behaviour") and (levels := list(query["totals"].get("level", {}).items())):
        for title, sign, some in (("raised", 1, levels), ("lowered", -1, levels[::-1])):
            rows = [(level, f"{score:+.4g}") for level, score in some[: data["settings"]["top"]] if sign * score > 0]
            yield Table(f"The levels that {title} it most", ("level", "score"), rows)
    else:
        yield Table("Raised it most", columns, [row(sample) for sample in query["top"]])
        yield Table("Lowered it most", columns, [row(sample) for sample in query["opposing"]])
    if carriers := query.get("eigenvectors"):
        rows = [(f"{each['index']} of {each['action']}", f"{each['without']:+.3f}") for each in carriers]
        yield Table("With one eigenvector of fc taken out of an action's logit", ("eigenvector", "behaviour"), rows)
    by_action: dict[str, float] = defaultdict(float)
    for action, total in query["totals"].get("action", {}).items():
        by_action[named(action)] += total
    for key, totals in (query["totals"] | {"action": by_action}).items():
        words = [f"{name} {total:+.3g}" for name, total in sorted(totals.items(), key=lambda item: -item[1])]
        few = [*words[:3], "…", *words[-3:]] if key in ("level", "episode") and len(words) > 6 else words
        yield from [f"By {key}: {', '.join(few)}"] * (len(words) > 1)
    yield (
        f"Scores cancel: over {query['samples']:,} samples Σ|score| is {number(query['cancellation'], ',.0f')}× their "
        f"sum, and those listed hold {number(query['shown'], '.2%')} of it."
    )
    yield from (f"Unattributed: {cause}." for cause in query.get("causes", ()))
    covered = query["coverage"]
    share = "an unknown share" if covered["share"] is None else f"{covered['share']:.1%}"
    start = (covered.get("optimiser_steps") or [0])[0]
    partly = f", from optimiser step {start:,} on" if start and covered["unit"] != "optimiser steps" else ""
    coverage = (
        f"Covers {covered['unit']} {covered['first']:,} to {covered['last']:,} of {covered['total']:,}{partly}, "
        f"which made {share} of the weight change."
    )
    if query["drift"] is not None:
        coverage += f" Replay drift: {query['drift']:.1e}."
    elif covered["first"] or start:
        coverage += f" Earlier steps are in the base; to score them too: {_replay_command(data)}"
    yield coverage


def _replay_command(data: Data) -> str:
    words = ["bimpala", "attribute", data.get("run", "RUN")]
    for name in (
        "site",
        "level",
        "step",
        "seed",
        "image",
        "action",
        "versus",
        "channel",
        "direction",
        "at",
        "behaviour",
    ):
        if (value := data["settings"].get(name)) is not None and (name, value) != ("seed", 0):
            words += [f"--{name}", *(value if isinstance(value, list) else [value])]
    return shlex.join([*map(str, words), "--replay"])


def _decompose(data: Data) -> Parts:
    sizes, chance = [abs(value) for value in data["values"]], data["random_effective_ranks"]
    shown = enumerate(data["values"][: max(data["top"], 8)])
    rows = [(i, f"{value:+.4g}", f"{sum(sizes[: i + 1]) / (sum(sizes) or 1):.1%}") for i, value in shown]
    term = "eigenvector" if data["site"] == "fc" else "eigenfilter"
    yield Table(f"{data['site']}, {data['direction']}", (term, "λ", "share of Σ|λ| so far"), rows)
    yield (
        f"Rank {data['rank']}; effective rank {data['effective_rank']:.1f}, against {min(chance):.1f} to "
        f"{max(chance):.1f} for {len(chance)} random directions."
    )
    where = "frames of play" if data["frames"] == "game" else f"frames of noise, since {data.get('no_game')}"
    yield f"They sum to the layer's output with a residual of {data['residual']:.1e} on {data['levels']:,} {where}."


def _ablate(data: Data) -> Parts:
    def cells(scores: Data | None) -> list[str]:
        if scores is None or scores["solved"] is None:
            return ["overflows"] * 2 * (scores is not None)
        return [played(scores, "solved", ".3f"), played(scores, "mean_steps", ".1f")]

    controlled = data["rows"][0]["control"] is not None
    columns = ["k", "solved", "steps", *["random k: solved", "random k: steps"] * controlled]
    rows = [[str(row["keep"]), *cells(row), *cells(row["control"])] for row in data["rows"]]
    terms = "eigenvectors" if data["sites"] == ["fc"] else "eigenfilters"
    each = f"{'centred ' * data['centred']}{data['basis'].removesuffix('s')}"
    title = f"The top k {terms} of each {each}, ranked by {data['rank_by'].replace('signed', 'signed value')}"
    yield Table(title, columns, [*rows, ["intact", *cells(data["intact"])]])
    yield f"Edited: {', '.join(data['sites'])}."
    levels = f"{data['levels']:,} levels from {data['start_level']:,}, at most {data['max_steps']:,} steps"
    yield f"{levels}; 95% intervals.{' Random terms are drawn anew for each level.' * controlled}"


def _probe(data: Data) -> Parts:
    first = next(iter(data["sites"].values()))
    scores, controls = [name for name in first if name in SCORES], list(first["controls"])
    rows = [
        [site, *(number(x, ".3f") for x in (*map(own.get, scores), *(own["controls"][c][scores[0]] for c in controls)))]
        for site, own in data["sites"].items()
    ]
    title = f"{concept(data)}: {data['split']['test']:,} test frames from held-out levels"
    yield Table(title, ["site", *map(SCORES.__getitem__, scores), *controls], rows)
    yield f"The last three are controls: {SCORES[scores[0]]} on shuffled labels, an untrained network and pixels."
    yield "A high score shows that a concept can be read, not that it is used: `bimpala explain` tests that."


def _explain(data: Data) -> Parts:
    scores = ", ".join(f"{SCORES[name]} {number(x, '.3f')}" for name, x in data["probe"].items() if name in SCORES)
    yield f"The probe for {concept(data)} at {data['site']} has {scores}."
    yield (
        f"Its first singular component holds {data['explained_variance'][0]:.0%} of the variance, "
        f"and {data['components_for_90']} of {len(data['singular_values'])} hold 90%."
    )
    yield (
        f"The concept moves the probe's output by {data['gap']:.3g}: {number(data['skip_share'], '.1%')} came through "
        f"the skip path, and the rest from {data['gate']}."
    )
    yield f"The terms sum to the probe's output with a relative residual of {data['residual']:.1e}.\n"
    for by, key in (("contribution", "eigenfilters"), ("importance", "eigenfilters_by_importance")):
        rows = [
            [f"{row['component']}, {row['term']}", *(f"{row[x]:.3g}" for x in ("value", "importance", "contribution"))]
            for row in data[key][:8]
        ]
        yield Table(f"Eigenfilters by {by}", ("component, eigenfilter", "λ", "importance sλ", "contribution"), rows)
    tests = {
        f"{intervention_name(e['intervention'], e['target'])}: {MEASURES[e['intervention'], e['measure']]}": e
        for e in data["interventions"]
    }
    means = [
        (name, *(number(e[x]["mean"], ".3f") for x in ("baseline", "treated", "control"))) for name, e in tests.items()
    ]
    effects = [
        (name, estimate(e["effect"], ".3f"), estimate(e["excess"], ".3f"), VERDICTS.get(e["verdict"], e["verdict"]))
        for name, e in tests.items()
    ]
    yield Table(f"Causal tests on {data['levels']:,} other levels", ("", "before", "after", "random"), means)
    yield Table("Their effects, with 95% intervals", ("", "effect", "beyond random", "verdict"), effects)
    yield "An effect is positive if the measure moved the way that it would if the agent used the concept."


def _compare(data: Data) -> Parts:
    rows = [
        (
            g["game"],
            g["label"],
            len(g["runs"]),
            f"{g['scored_at']:,}",
            *(estimate(g[x], ".2f") for x in ("score", "normalised")),
        )
        for g in data["groups"]
    ]
    columns = ("game", "agent", "seeds", "at step", "score", "normalised")
    yield Table("Mean scores, with 95% bootstrap intervals over seeds", columns, rows)
    if overall := data["iqm"] | ({" − ".join(data["iqm"]): data["difference"]} if data["difference"] else {}):
        title = f"Interquartile mean of normalised scores: {', '.join(data['games'])}"
        yield Table(title, ("agent", "IQM"), [(label, estimate(each, ".2f")) for label, each in overall.items()])
    yield from (_SCORED_ON[data["score"]], *data["notes"], "")
    if matched := [_matches(group) for group in data["groups"] if group["matches"]]:
        yield from matched
        yield "Each cell: the mean |r| with its partners (what chance reaches), and the pairs in which it recurs."
    elif data["top"]:
        yield "Matching eigenvectors needs two seeds of a bilinear agent."


def _matches(group: Data) -> Table:
    def cell(found: Sequence[Data]) -> str:
        correlation, chance = (mean(match[name] for match in found) for name in ("correlation", "chance"))
        return f"{correlation:.2f} ({chance:.2f}) {sum(match['recurs'] for match in found)}/{len(found)}"

    cells: dict[str, dict[int, list[Data]]] = defaultdict(lambda: defaultdict(list))
    for match in group["matches"]:
        cells[match["direction"]][match["eigenvector"]].append(match)
    rows = [(direction, *map(cell, found.values())) for direction, found in cells.items()]
    title = f"Eigenvectors of fc that recur between seeds: {group['game']}, {group['label']}"
    return Table(title, ["", *(f"eigenvector {i}" for i in cells["value"])], rows)


_SUMMARIES: dict[str, Callable[[Data], Parts]] = {
    each.__name__[1:]: each for each in (_evaluate, _attribute, _decompose, _ablate, _probe, _explain, _compare)
}
