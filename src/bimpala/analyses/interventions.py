"""The causal tests in words: what was done, what happened beside the control, and what follows."""

from collections.abc import Sequence

from bimpala.analyses.concepts import Asked
from bimpala.display import estimate, number
from bimpala.display.words import MEASURES, intervention_name
from bimpala.probes import verdicts
from bimpala.probes.verdicts import Effect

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


def explained(effects: Sequence[Effect], site: str, gate: str) -> dict[str, list[str]]:
    """Paragraphs under each intervention's name."""
    found: dict[str, list[str]] = {}
    for test in effects:
        done = _DONE.get("all of" if test.target.startswith("all of") else test.target, _DONE[test.intervention])
        before, after, control = (number(each.mean, ".3f") for each in (test.baseline, test.treated, test.control))
        follows = _FOLLOWS[test.verdict].format(
            effect=estimate(test.effect, ".3f"), excess=estimate(test.excess, ".3f"), margin=test.margin
        )
        name = intervention_name(test.intervention, test.target)
        found.setdefault(name, [done.format(site=site, gate=gate)]).append(
            f"The {MEASURES[test.intervention, test.measure]} goes from {before} to {after}, and with the control to "
            f"{control}. {follows}"
        )
    return found


def conclusion(effects: Sequence[Effect], asked: Asked, site: str) -> str:
    passed = [test for test in effects if test.verdict == verdicts.CAUSAL]
    narrow = [test for test in passed if test.intervention == "removal" or test.target == "probe's direction"]
    names = dict.fromkeys(f"“{intervention_name(test.intervention, test.target)}”" for test in passed)
    tests = sum(test.measure != "reading" for test in effects)
    evidence = f"{len(passed)} of {tests} measures of its behaviour beat a random control ({', '.join(names)})"
    if narrow:
        return f"There is some evidence that the agent uses what the probe for “{asked}” reads at {site}: {evidence}."
    if passed:
        return (
            f"The agent uses “{asked}” near {site}, but no test shows that it uses the part that the "
            f"probe reads: {evidence}."
        )
    return f"No test shows that the agent uses “{asked}” at {site}: none clearly beat its random control."
