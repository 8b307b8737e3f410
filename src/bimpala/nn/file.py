"""The agent file, and finding an agent from a name, a run folder or a checkpoint. No file is ever run as code."""

import zipfile
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn

from bimpala.errors import InputError, first_line
from bimpala.files import check_format, read_tensors, write_tensors
from bimpala.nn.agent import Agent, Origin

FORMAT = 2
BUNDLED = Path(__file__).parent.parent / "agents"
Network = TypeVar("Network", bound=nn.Module)


def describe(network: nn.Module) -> dict[str, Any]:
    """An agent file's metadata. Of a user's own class it holds no options: only the user can build one."""
    options = network.options if type(network) is Agent else None
    return {"format": FORMAT, **asdict(getattr(network, "origin", Origin())), "network": options}


def save(agent: nn.Module, path: str | Path) -> None:
    """Write an agent file, atomically."""
    # Copies, because safetensors refuses weights that share memory.
    write_tensors(Path(path), {name: weight.clone() for name, weight in agent.state_dict().items()}, describe(agent))


@overload
def load(source: str | Path, *, step: int | None = None) -> Agent: ...
@overload
def load(source: str | Path, *, step: int | None = None, into: Network) -> Network: ...
def load(source: str | Path, *, step: int | None = None, into: nn.Module | None = None) -> nn.Module:
    """Load an agent onto the CPU, in evaluation mode.

    >>> load("maze").origin.steps
    21331968

    Args:
        source: A bundled name, a run folder, a checkpoint or an agent file.
        step: For a run folder, the last agent saved at or before this environment step.
        into: For a network of your own class, an instance to fill.
    """
    path = locate(source, step)
    if zipfile.is_zipfile(path) or path.suffix == ".ckpt":
        checkpoint = read_checkpoint(path)
        metadata = checkpoint.get("bimpala_agent", {})
        check_format(path, "checkpoint", metadata.get("format"), FORMAT)
        weights = {
            name.removeprefix("network."): weight
            for name, weight in checkpoint["state_dict"].items()
            if name.startswith("network.")
        }
    else:
        weights, metadata = read_tensors(path, "agent file", FORMAT)
    return restore(path, weights, metadata, into)


def restore(
    path: Path, weights: Mapping[str, Tensor], metadata: Mapping[str, Any], into: nn.Module | None
) -> nn.Module:
    """Build the network that `metadata` describes, or fill `into`. `path` names the source in errors."""
    if into is None and metadata.get("network") is None:
        raise InputError(f"{path} does not hold a bimpala Agent; in Python, pass an instance of its class as `into`")
    try:
        network = into
        if network is None:
            with torch.device("meta"):  # nothing is allocated on the file's word, and no random number is drawn
                network = Agent(**metadata["network"])
        network.load_state_dict({name: weight.clone() for name, weight in weights.items()}, assign=into is None)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{path} does not fit the network: {' '.join(str(error).split())[:300]}") from error
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise InputError(f"{path} is damaged: it has weights that are not finite")
    origin = Origin(**{field.name: metadata[field.name] for field in fields(Origin) if field.name in metadata})
    setattr(network, "origin", origin)  # noqa: B010 (a user's class declares no such attribute)
    return network.eval()


def locate(source: str | Path, step: int | None = None) -> Path:
    """The file that `load` reads. A bare bundled name always means the bundled agent: write ./maze for a folder."""
    bundled = {file.stem: file for file in sorted(BUNDLED.glob("*.safetensors"))}
    path = bundled.get(source.lower() if isinstance(source, str) else "", Path(source).expanduser())
    if not path.exists():
        raise InputError(f"no agent at {str(source)!r}: give a run folder, a file, or one of {', '.join(bundled)}")
    if not path.is_dir():
        if step is not None:
            raise InputError(f"`step` needs a run folder, and {source} is a single agent")
        return path
    if step is None:
        if not (path / "agent.safetensors").exists():
            raise InputError(f"{path} is not a run folder: it has no agent.safetensors")
        return path / "agent.safetensors"
    saved = {int(file.stem): file for file in path.glob("agents/*.safetensors") if file.stem.isdigit()}
    earlier = [saved_at for saved_at in saved if saved_at <= step]
    if not earlier:
        raise InputError(f"{path} has no agent from step {step:,} or earlier")
    return saved[max(earlier)]


def run_of(source: str | Path) -> Path | None:
    """The run folder whose final agent this is, if any."""
    file = locate(source)
    return file.parent if file.name == "agent.safetensors" else None


def analyses_folder(source: str | Path) -> Path:
    """Where an agent's analyses are kept: `analyses/` in its run folder, or else `./analyses/<its name>/`."""
    run = run_of(source)
    return run / "analyses" if run else Path("analyses", locate(source).stem)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read a Lightning checkpoint as plain data, after checking the archive's checksums, which torch skips."""
    try:
        with zipfile.ZipFile(path) as archive:
            if (broken := archive.testzip()) is not None:
                raise ValueError(f"{broken} fails its checksum")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        if "state_dict" not in checkpoint:
            raise ValueError("it has no state_dict")
    except Exception as error:  # unpickling damaged bytes can raise nearly anything
        raise InputError(f"the checkpoint {path} is damaged or is not plain data: {first_line(error)}") from error
    return checkpoint
