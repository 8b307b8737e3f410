"""What a circuit prints."""

from typing import TYPE_CHECKING

from bimpala.display import Parts, Table
from bimpala.eigen.circuits.interventions import KNOCKED_OUT, Interventions, Outcome

if TYPE_CHECKING:
    from bimpala.eigen.circuits.result import Circuit

_LISTED = 5
_IN_A_LAYER = 3


def summarise(found: "Circuit") -> Parts:
    where = found.where or ("on this frame" if found.frame_count == 1 else f"over {found.frame_count:,} frames")
    mean = " on average" if found.frame_count > 1 else ""
    yield (
        f"{where[0].upper()}{where[1:]}, {found.likeliest} has a probability of "
        f"{found.probabilities[found.likeliest]:.0%} and {found.decision.label} is {found.output:+.4g}{mean}."
    )
    yield (
        f"The {'pixels' if found.is_picture else 'inputs'} give {found.pixels.sum():+.4g} and the biases "
        f"{found.base:+.4g}, with a residual of {found.residual:.0e}."
    )
    if found.regions:
        rows = [(name, f"{r.score:+.4g}", f"{r.share:.1%}", f"{r.area:.1%}") for name, r in found.regions.items()]
        yield Table("Where it looked", ("pixels of", "add", "share of the map", "share of the frame"), rows)
    if not found.is_picture:
        yield Table("The inputs", ("input", "adds"), [(name, f"{x:+.4g}") for name, x in found.inputs(_LISTED).items()])
    yield _strongest(found)
    if found.interventions:
        yield _tests(found, found.interventions)
    if found.chosen:
        yield from _sources(found, found.chosen)


def _strongest(found: "Circuit") -> Table:
    listed = found.strongest(_IN_A_LAYER)[:_LISTED]
    title = f"The strongest of {found.all_nodes:,} nodes, at most {_IN_A_LAYER} of a layer"
    if any(node.place for node in listed):
        title += ", as layer/filter@row,column"
    if any(node.place_in_words for node in listed):
        rows = [(node.name, f"{node.score:+.4g}", node.place_in_words or "") for node in listed]
        return Table(title, ("node", "carries", "where"), rows)
    return Table(title, ("node", "carries"), [(node.name, f"{node.score:+.4g}") for node in listed])


def _sources(found: "Circuit", name: str) -> Parts:
    feeds = list(found.inflow(name).items())
    parts = [f"{source} {score:+.4g}" for source, score in feeds[:_LISTED]]
    if rest := feeds[_LISTED:]:
        parts.append(f"{len(rest)} more {sum(score for _, score in rest):+.4g}")
    yield f"What feeds {name} (--node lists another): {'; '.join(parts)}."
    if command := found.node(name).attribute:
        yield f"The training experience that built it: {command}"


def _tests(found: "Circuit", tests: Interventions) -> Table:
    outcomes = {
        "all": Outcome(found.output, 1),
        f"only the circuit's {tests.nodes}": tests.only,
        f"only {tests.nodes} random ones": tests.only_random,
        f"all but the circuit's {tests.nodes}": tests.without,
        f"all but {tests.nodes} random ones": tests.without_random,
    }
    if found.knocked_out:
        outcomes[f"all but {KNOCKED_OUT}, knocked out in turn"] = found.knocked_out
    rows = [(name, f"{each.output:+.4g}", f"{each.unchanged:.0%}") for name, each in outcomes.items()]
    return Table("The network with nodes switched off", ("nodes left on", "output", "same action"), rows)
