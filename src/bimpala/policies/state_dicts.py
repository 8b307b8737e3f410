"""Finding a network's weights in what another program saved: under any key, and behind any common prefix."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from bimpala.errors import InputError

Weights = dict[str, Tensor]
_WRAPPERS = re.compile(r"(^|(?<=\.))(module|_orig_mod)\.")  # of DataParallel and of torch.compile
_USUAL_KEYS = ("model_state_dict.", "state_dict.")
_STATISTICS = re.compile(r"obs?_(rms|mean|norm)|^(observation_|state_)?normali[sz]er|vec_?norm", re.IGNORECASE)
_DEEPEST = 6


@dataclass(frozen=True)
class _Found:
    """A tensor, and the keys of the mapping that holds it."""

    tensor: Tensor
    holder: str


class Saved:
    """Every tensor in a file, under the keys that lead to it, joined by dots."""

    def __init__(self, path: object, saved: Any) -> None:
        self.path = path
        self._found: dict[str, _Found] = {}
        self._statistics: list[str] = []
        self._gather(saved, "", 0, set())

    def __bool__(self) -> bool:
        return bool(self._found)

    @property
    def names(self) -> list[str]:
        return list(self._found)

    def has(self, name: str) -> bool:
        return any(each == name or each.endswith(f".{name}") for each in self._found)

    def like(self, names: Collection[str]) -> Weights:
        """The weights behind the prefix that fits these names best, with any others of the same state dict."""
        own = {_WRAPPERS.sub("", name): name for name in names}
        prefix, fitting = self._best_prefix(own)
        holders = {self._found[prefix + name].holder for name in fitting}
        if not fitting:  # so that the mismatch can be told
            prefix = Counter(found.holder for found in self._found.values()).most_common(1)[0][0]
            holders = {prefix}
        used = {name: x.tensor for name, x in self._found.items() if name.startswith(prefix) and x.holder in holders}
        self._refuse_statistics(used)
        return {own.get(name.removeprefix(prefix), name.removeprefix(prefix)): x for name, x in used.items()}

    def _best_prefix(self, names: Collection[str]) -> tuple[str, list[str]]:
        """The prefix behind which most of these names are, and those names."""
        fitting: dict[str, list[str]] = {}
        for full in self._found:
            for start in (0, *(dot.end() for dot in re.finditer(r"\.", full))):
                if full[start:] in names:
                    fitting.setdefault(full[:start], []).append(full[start:])
        most = max(map(len, fitting.values()), default=0)
        best = [prefix for prefix, found in fitting.items() if len(found) == most]
        best = [prefix for prefix in best if prefix in _USUAL_KEYS][:1] or best
        if not best:
            return "", []
        if most == len(names) and not all(self._same(best[0], other) for other in best[1:]):
            raise InputError(
                f"{self.path} holds several networks that fit, under {', '.join(each[:-1] for each in best[:6])}: "
                "save the state dict that you mean in a file of its own"
            )
        return best[0], fitting[best[0]]

    def _same(self, first: str, second: str) -> bool:
        def behind(prefix: str) -> Weights:
            return {name.removeprefix(prefix): x.tensor for name, x in self._found.items() if name.startswith(prefix)}

        others = behind(second)
        return all(weight.equal(others[name]) for name, weight in behind(first).items() if name in others)

    def _refuse_statistics(self, used: Collection[str]) -> None:
        """Without them, an agent that was trained on normalised observations plays badly."""
        for key in self._statistics:
            if not any(name.startswith(key) for name in used):
                raise InputError(
                    f"{self.path} also holds `{key}`, so its agent seems to need normalised observations. Make your "
                    "network's `forward`, or the `prepare` of `wrap`, normalise them in the same way, and load a file "
                    "of the weights alone: torch.save(network.state_dict(), file)"
                )

    def _gather(self, saved: Any, holder: str, depth: int, seen: set[int]) -> None:
        if not isinstance(saved, Mapping | list | tuple) or depth > _DEEPEST or id(saved) in seen:
            return
        seen.add(id(saved))
        for key, item in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
            name = _WRAPPERS.sub("", f"{holder}{key}")
            if _STATISTICS.search(str(key)) and item is not None and item is not False:
                self._statistics.append(name)
            if isinstance(item, Tensor):
                self._found[name] = _Found(item, holder)
            else:
                self._gather(item, _WRAPPERS.sub("", f"{holder}{key}."), depth + 1, seen)


def check_fit(path: object, weights: Mapping[str, Tensor], network: nn.Module) -> None:
    """Name the keys and shapes that differ. A gate makes room for the weights of an edit by itself."""
    given = _shapes(weights)
    own = _shapes(network.state_dict())
    kinds = {
        "other shapes": [
            f"{name} is {given[name]} in the file and {shape} in the network"
            for name, shape in own.items()
            if name in given and shape not in (None, given[name])
        ],
        "missing from the file": [f"{name} {shape}" for name, shape in own.items() if name not in given],
        "not in the network": [f"{name} {shape}" for name, shape in given.items() if name not in own],
    }
    if faults := [f"{kind}: {_first_few(names)}" for kind, names in kinds.items() if names]:
        raise InputError(f"{path} does not fit the network; {'; '.join(faults)}")


def _shapes(state: Mapping[str, Any]) -> dict[str, list[int] | None]:
    """A lazy layer's weights have none yet."""
    tensors = {name: x for name, x in state.items() if ".edit." not in name and isinstance(x, Tensor)}
    return {name: None if nn.parameter.is_lazy(x) else list(x.shape) for name, x in tensors.items()}


def _first_few(names: list[str]) -> str:
    shown = ", ".join(names[:4])
    return shown if len(names) <= 4 else f"{shown} and {len(names) - 4} more"
