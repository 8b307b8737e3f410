"""The causal tests in words: what was done, what happened beside the control, and what follows."""

from bimpala.probes import verdicts
from bimpala.report.summaries import Data, concept, estimate, number
from bimpala.words import MEASURES, intervention_name

_DONE = {
    "removal": "The eigenfilters of {gate} that add most to the probe's output are removed. The control removes "
    "others, which change that layer's output as much. The probe's gap is its output with the concept, less that "
    "without. The distance between two policies is the share of moves on which they differ.",
    "all of": "The agent sees a level without the concept, but that site is given all that it holds with the concept. "
    "If the agent uses it, its policy comes closer to the one with the concept. The control is a random change "
    "as large. A block's gate is only what it adds to its input, and not its whole output.",
    "patching": "The agent sees a level without the concept, and only what the probe reads at {site} is set as if the "
    "concept were there. The control is a random change as large.",
    "steering": "In mazes with no cheese, the part of the cheese's trace that the probe reads is added to {site} at "
    "every step. If the agent uses it, the mouse goes to that cell more often. The control is a random vector as long.",
    "mean difference": "In mazes with no cheese, the whole trace that a cheese leaves on average is added to {site} at "
    "every step. The control is a random vector as long.",
}
_FOLLOWS = {
    verdicts.CAUSAL: "The change is {effect}, where {margin:.2g} counts, and it beats the control by {excess}. So the "
    "agent makes use of this.",
    verdicts.UNUSED: "The change is surely less than {margin:.2g}, the least that counts, so this is not used.",
    verdicts.DECODABLE: "The change is surely less than {margin:.2g}, the least that counts, so this can be read but "
    "is not used.",
    verdicts.UNSPECIFIC: "The control does as much, so this shows nothing about the concept.",
    verdicts.SLIGHT: "That beats the control by less than {margin:.2g}, the least that counts.",
    verdicts.RIVALLED: "That beats the average control, but one random set does as much, so it shows nothing special.",
    verdicts.OPPOSITE: "That is the opposite of what using the concept would give.",
    verdicts.INCONCLUSIVE: "These levels do not settle it either way.",
    "carries the reading": "So these eigenfilters do write part of what the probe reads. That alone is not behaviour.",
    "does not carry the reading": "So nearly all that the probe reads comes from elsewhere.",
}


def explained(data: Data) -> dict[str, list[str]]:
    """Paragraphs under each intervention's name."""
    found: dict[str, list[str]] = {}
    for effect in data["interventions"]:
        kind, target = effect["intervention"], effect["target"]
        done = _DONE.get("all of" if target.startswith("all of") else target, _DONE[kind]).format_map(data)
        before, after, control = (number(effect[x]["mean"], ".3f") for x in ("baseline", "treated", "control"))
        sizes = {name: estimate(effect[name], ".3f") for name in ("effect", "excess")}
        found.setdefault(intervention_name(kind, target), [done]).append(
            f"The {MEASURES[kind, effect['measure']]} goes from {before} to {after}, and with the control to "
            f"{control}. {_FOLLOWS[effect['verdict']].format_map(effect | sizes)}"
        )
    return found


def conclusion(data: Data) -> str:
    passed = [effect for effect in data["interventions"] if effect["verdict"] == verdicts.CAUSAL]
    narrow = [e for e in passed if e["intervention"] == "removal" or e["target"] == "probe's direction"]
    names = dict.fromkeys(f"“{intervention_name(e['intervention'], e['target'])}”" for e in passed)
    tests = sum(effect["measure"] != "reading" for effect in data["interventions"])
    evidence = f"{len(passed)} of {tests} measures of its behaviour beat a random control ({', '.join(names)})"
    if narrow:
        return (
            f"There is some evidence that the agent uses what the probe for "
            f"“{concept(data)}” reads at {data['site']}: {evidence}."
        )
    if passed:
        return (
            f"The agent uses “{concept(data)}” near {data['site']}, but no test shows that it uses the part that the "
            f"probe reads: {evidence}."
        )
    return (
        f"No test shows that the agent uses “{concept(data)}” at {data['site']}: none clearly beat its random control."
    )
