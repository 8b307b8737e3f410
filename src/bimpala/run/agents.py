"""Finding an agent from a bundled name, a run folder, a checkpoint or an agent file."""

from pathlib import Path
from typing import Any, TypeVar, overload

from torch import nn

from bimpala.envs import ProcGen
from bimpala.errors import InputError
from bimpala.nn import Agent, Origin
from bimpala.nn.file import read_agent
from bimpala.run.folder import Run
from bimpala.storage.paths import PathLike, as_path

BUNDLED = Path(__file__).parent.parent / "agents"
Network = TypeVar("Network", bound=nn.Module)


@overload
def load(source: str | Path | Run, *, step: int | None = None) -> Agent: ...
@overload
def load(source: str | Path | Run, *, step: int | None = None, into: Network) -> Network: ...
def load(source: str | Path | Run, *, step: int | None = None, into: nn.Module | None = None) -> nn.Module:
    """Load an agent onto the CPU, in evaluation mode. No file is ever run as code.

    >>> load("maze").origin.steps
    21331968

    Args:
        source: A bundled name, a run folder, a checkpoint or an agent file; or a state dict that another program saved.
        step: For a run folder, the last agent saved at or before this environment step.
        into: For a network of your own class, an instance to fill. Without one, a state dict must have the layout of
            the paper's authors, of procgen-tools or of CleanRL.
    """
    file = locate(source, step)
    agent: Any = read_agent(file, into)
    if file.parent == BUNDLED and agent.origin.task.levels is None:  # another program trained it, on all easy mazes
        agent.origin = Origin(ProcGen("maze").as_task(), agent.origin.steps)
    run = Run.holding(file)
    return agent if run is None else run.stamp(agent)


def bundled_agents() -> dict[str, Path]:
    return {file.stem: file for file in sorted(BUNDLED.glob("*.safetensors"))}


def locate(source: PathLike, step: int | None = None) -> Path:
    """The file that `load` reads. A bare bundled name always means the bundled agent: write ./maze for a folder."""
    bundled = bundled_agents()
    path = bundled.get(source.lower() if isinstance(source, str) else "", as_path(source))
    if not path.exists():
        raise InputError(f"no agent at {str(source)!r}: give a run folder, a file, or one of {', '.join(bundled)}")
    if path.is_dir():
        return Run(path).agent_file_at(step)
    if step is not None:
        raise InputError(f"`step` needs a run folder, and {source} is a single agent")
    return path
