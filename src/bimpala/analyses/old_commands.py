"""The list of commands. `bimpala --help` reads it, so it imports nothing slow."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from bimpala.analyses.options import Option

if TYPE_CHECKING:
    from bimpala.analyses.numbers import Numbers


@dataclass(frozen=True)
class Command:
    """What a command's file names `COMMAND`.

    Attributes:
        function: Its arguments are the command's options, and its docstring's first line heads their help.
        numbers: The type of what it saves, unless it saves no analysis.
        options: The options that `options.SHARED` lacks, or that mean something else here.
    """

    function: Callable[..., Any]
    numbers: "type[Numbers] | None"
    options: Mapping[str, Option] = field(default_factory=dict)


class Entry(NamedTuple):
    """A command's module under bimpala, and its line in `bimpala --help`."""

    module: str
    summary: str

    def load(self) -> Command:
        return import_module(f"bimpala.{self.module}").COMMAND


ANALYSES = {
    "evaluate": Entry("analyses.commands.evaluate", "play seeded levels: return, share solved and steps"),
    "attribute": Entry("analyses.commands.attribute", "trace a prediction to the training experience behind it"),
    "circuit": Entry("analyses.commands.circuit", "what in a frame made a decision, and through which filters"),
    "decompose": Entry("analyses.commands.decompose", "eigenfilters of a bilinear layer, for one direction"),
    "ablate": Entry("analyses.commands.ablate", "play with only the top k eigenfilters"),
    "probe": Entry("analyses.commands.probe", "probe every site for a concept, with controls"),
    "explain": Entry("analyses.commands.explain", "read a probe as eigenfilters, and test it by intervention"),
    "compare": Entry("analyses.commands.compare", "learning curves and shared mechanisms of several runs"),
}
