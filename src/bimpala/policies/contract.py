"""The one checker of the contract that this package states, and the reader of a policy's outputs."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pickle import PicklingError
from typing import Any, TypeVar

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, OneHotCategorical
from torch.overrides import TorchFunctionMode

from bimpala.errors import InputError, first_line

Answer = tuple[Float[Tensor, "batch actions"], Float[Tensor, " batch"] | None]
Model = TypeVar("Model", bound=nn.Module)
_MASK = 1e4  # a logit of this size masks an action, and says nothing of how the others round
_EXAMPLES = 8  # frames on which a player is examined
_EXAMPLES_A_CALL = 2  # so that some come from later steps
_RECURRENT = (
    "Recurrent policies are not supported: use one that sees several frames at once, as "
    "gymnasium.wrappers.FrameStackObservation gives them"
)


@contextmanager
def evaluating(policy: object) -> Iterator[None]:
    """Eval mode, and afterwards each layer's own again. Dropout would change the policy, and batch norm the network."""
    training = [layer for layer in policy.modules() if layer.training] if isinstance(policy, nn.Module) else []
    try:
        for layer in training:
            layer.training = False
        yield
    finally:
        for layer in training:
            layer.training = True


class _Detaching(TorchFunctionMode):
    """Lets deepcopy pass a tensor that is part of a graph, such as an activation that a module kept."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))


def copy_network(network: Model) -> Model:
    try:
        with _Detaching():
            return copy.deepcopy(network)
    except (TypeError, RuntimeError, PicklingError) as error:
        raise InputError(f"the model holds something that cannot be copied: {first_line(error)}") from error


class Reader:
    """Turns one network's outputs into logits and values. Its first answer settles whether it gives probabilities."""

    def __init__(self, policy: object, probabilities: bool | None = None) -> None:
        self.name = name_of(policy)
        self.probabilities = probabilities
        self._further_arguments = _further_arguments(policy)

    def __call__(self, outputs: Any, count: int) -> Answer:
        if (answer := _answer(outputs, count)) is None:
            self.refuse_state(outputs, count)
            raise InputError(self._fault(outputs, count))
        logits, value = answer
        if self.probabilities is None:
            self.probabilities = _are_probabilities(logits.detach())
        return (_logarithm(logits) if self.probabilities else logits), value

    def fits(self, outputs: Any, count: int) -> bool:
        return _answer(outputs, count) is not None

    def refuse_state(self, outputs: Any, count: int) -> None:
        """Refuse logits beside something that `forward` could be given back."""
        has_logits = _logits(_several(outputs)[0], count) is not None
        if self._further_arguments and has_logits and not self.fits(outputs, count):
            raise InputError(
                f"{self.name} returns {_shapes(outputs)} and takes `{self._further_arguments[0]}`, so it seems to "
                f"carry a state from step to step. {_RECURRENT}. If it has no state, return only logits and values"
            )

    def _fault(self, outputs: Any, count: int) -> str:
        first = _several(outputs)[0]
        advice = "Change its `forward`, or subclass it"
        if isinstance(first, Distribution) and _logits(first, count) is None:
            advice = "Only one choice among discrete actions is supported"
        elif isinstance(first, Tensor) and not first.is_floating_point():
            advice = (
                "It seems to sample an action itself: return the logits from which it samples, or for a model of "
                "Stable-Baselines3, take bimpala.dual.sb3.agent_of(model)"
            )
        elif len(_several(outputs)) > 2:
            advice = f"Leave out the third, unless it is a state. {_RECURRENT}"
        return (
            f"{self.name} must return logits, then values, shaped [{count}, actions] and [{count}], "
            f"but it returns {_shapes(outputs)}. {advice}"
        )


class Player:
    """Any network or function, as a policy. It is examined on the first few different frames that it meets.

    Args:
        actions: How many logits it must give.
        examined: Skip that, as for a network that says so itself.
    """

    def __init__(self, policy: Callable[[Any], Any], actions: int | None = None, *, examined: bool = False) -> None:
        self.policy = policy
        self.actions = actions
        self.examined = examined or getattr(policy, "examined", False)
        self._reader = Reader(policy)
        self._met: list[Tensor] = []
        self._may_be_q_values = False
        weight = next(policy.parameters(), None) if isinstance(policy, nn.Module) else None
        self._device = torch.device("cpu") if weight is None else weight.device

    @torch.no_grad()
    def __call__(self, frames: Shaped[Tensor, "batch ..."]) -> Answer:
        frames = frames.to(self._device)
        with evaluating(self.policy):
            if not self.examined:
                self._examine(frames)
            outputs = self.policy(frames)
        logits, value = self._reader(outputs, len(frames))
        if self.actions not in (None, logits.shape[1]):
            hint = ": see `four_moves`" if {self.actions, logits.shape[1]} == {4, 15} else ""
            raise InputError(f"this game has {self.actions} actions, but the agent has {logits.shape[1]} logits{hint}")
        # A function that returns `logits, None` has said what they are. `wrap` gives that for any network.
        if value is None and (isinstance(self.policy, nn.Module) or isinstance(outputs, Tensor)):
            self._may_be_q_values |= bool(logits.logsumexp(dim=1).abs().max() > 1e-3)
        return logits, value

    def refuse_q_values(self) -> None:
        """For a caller that is about to sample actions from what it has been given."""
        if self._may_be_q_values:
            raise InputError(
                f"{self._reader.name} gives no value, so its outputs may be logits or Q-values. If they are Q-values, "
                "play with `greedy`. If they are logits, say so by returning their log_softmax"
            )

    def _examine(self, frames: Shaped[Tensor, "batch ..."]) -> None:
        before = len(self._met)
        for frame in frames:
            if len(self._met) < before + _EXAMPLES_A_CALL and not any(frame.equal(other) for other in self._met):
                self._met.append(frame.clone())
        if len(self._met) > before:
            self._reader(examine(self.policy, torch.stack(self._met)), len(self._met))
        self.examined = len(self._met) >= _EXAMPLES


@torch.no_grad()
def examine(network: Callable[[Any], Any], frames: Shaped[Tensor, "batch ..."]) -> Any:
    """Refuse a network whose outputs for a frame depend on anything else, and return them."""
    name = name_of(network)

    def outputs_of(batch: Tensor, seed: int = 0) -> Any:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return network(batch.clone())

    def numbers(batch: Tensor, seed: int = 0) -> list[Tensor]:
        return _numbers(outputs_of(batch, seed), len(batch))

    with evaluating(network):
        outputs = _first_run(outputs_of, network, frames)
        Reader(network).refuse_state(outputs, len(frames))
        first = _numbers(outputs, len(frames))
        if not _agree(first, numbers(frames)):
            raise _keeps_state(name)
        if not _agree(first, numbers(frames, seed=1)):
            raise InputError(
                f"{name} draws random numbers even in eval mode: make its dropout or noise follow `self.training`, "
                "and return the logits and not a sampled action (for a model of Stable-Baselines3, take "
                "bimpala.dual.sb3.agent_of(model))"
            )
        # A memory that is kept for each row of the batch now carries into another frame's answer.
        if not _agree([x.roll(1, 0) for x in first], numbers(frames.roll(1, 0))):
            raise _keeps_state(name)
        # The last frame among copies of itself, in a batch of another size. Alone, it may lose an axis to `squeeze`.
        if not _agree([x[-1:] for x in first], [x[:1] for x in numbers(frames[[-1] * (len(frames) + 1)])]):
            raise InputError(
                f"what {name} gives for a frame depends on the rest of the batch. The usual causes are a softmax or a "
                "mean over the wrong axis, batch norm without running statistics, and a recurrent layer that reads "
                "the batch as time: make each row of its outputs depend on one frame only"
            )
    return outputs


def name_of(policy: object) -> str:
    return type(policy).__name__ if isinstance(policy, nn.Module) else "the policy"


def _keeps_state(name: str) -> InputError:
    return InputError(
        f"{name} answers the same frames differently the second time, so it keeps a state between calls, or "
        f"draws random numbers. {_RECURRENT}. Running statistics must stand still in eval mode"
    )


def _first_run(run: Callable[[Tensor], Any], network: object, frames: Tensor) -> Any:
    name = name_of(network)
    try:
        return run(frames)
    except InputError:
        raise
    except NotImplementedError as error:
        raise InputError(f"{name} has no `forward`: give it one that returns logits, then values") from error
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        if isinstance(error, TypeError) and (needed := _further_arguments(network, required=True)):
            raise InputError(f"{name} needs `{needed[0]}` as well as frames. {_RECURRENT}") from error
        raise InputError(
            f"{name} does not run on {frames.dtype} {list(frames.shape)} ({first_line(error)}): "
            "give `wrap` a `prepare` that converts such frames, or an `example` batch of the network's inputs"
        ) from error


def _further_arguments(policy: object, required: bool = False) -> list[str]:
    """Those of a module's `forward` besides the frames, also where `wrap` or a subclass stands in front of it."""
    policy = getattr(policy, "_orig_mod", policy)  # what torch.compile wrapped
    kinds = type(policy).__mro__ if isinstance(policy, nn.Module) else ()
    forwards = [vars(kind)["forward"] for kind in kinds if inspect.isfunction(vars(kind).get("forward"))]
    return [
        each.name
        for forward in forwards
        for each in [*inspect.signature(forward).parameters.values()][2:]
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) and (each.default is each.empty or not required)
    ]


def _several(outputs: Any) -> list[Any]:
    return list(outputs) if isinstance(outputs, tuple | list) and outputs else [outputs]


def _answer(outputs: Any, count: int) -> Answer | None:
    """None unless the outputs have the contract's form."""
    first, *others = _several(outputs)
    logits = _logits(first, count)
    value = others[0] if others else None
    if logits is None or len(others) > 1 or not _is_value(value, count):
        return None
    return logits, None if value is None else value.reshape(count)


def _logits(output: Any, count: int) -> Tensor | None:
    if isinstance(output, Categorical | OneHotCategorical):
        output = output.logits
    if not isinstance(output, Tensor) or not output.is_floating_point():
        return None
    if count == 1 and output.ndim == 1 and len(output) > 1:  # `squeeze` took the batch's axis
        return output[None]
    return output if output.ndim == 2 and len(output) == count else None


def _is_value(output: Any, count: int) -> bool:
    if output is None:
        return True
    return isinstance(output, Tensor) and output.numel() == count and output.shape in ((), (count,), (count, 1))


def _are_probabilities(outputs: Float[Tensor, "batch actions"]) -> bool:
    rounding = max(1e-3, 8 * torch.finfo(outputs.dtype).eps)  # many add a little, or clamp, to keep clear of 0
    return bool((outputs >= 0).all() and ((outputs.sum(dim=1) - 1).abs() <= rounding).all())


def _logarithm(probabilities: Tensor) -> Tensor:
    """A probability that rounds to 0 gives a finite logit and gradient."""
    return probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log()


def _numbers(outputs: Any, count: int) -> list[Tensor]:
    """Copies of the outputs that have a row for each frame."""
    found = [x.logits if isinstance(x, Categorical | OneHotCategorical) else x for x in _several(outputs)]
    return [x.clone() for x in found if isinstance(x, Tensor) and x.shape[:1] == (count,)]


def _agree(first: list[Tensor], second: list[Tensor]) -> bool:
    """Up to rounding, which may differ from row to row of a batch."""
    for one, other in zip(first, second, strict=False):
        rounding = 8 * torch.finfo(one.dtype).eps if one.is_floating_point() else 0
        share = max(1e-4, rounding)
        sizes = one.double().nan_to_num(0, 0, 0).abs()
        size = float(sizes.masked_fill(sizes >= _MASK, 0).max())
        if not torch.allclose(one.double(), other.double(), share, share * size + 1e-6, equal_nan=True):
            return False
    return True


def _shapes(outputs: Any) -> str:
    def one(output: Any) -> str:
        if isinstance(output, Tensor):
            return f"{'' if output.is_floating_point() else 'whole numbers '}{list(output.shape)}"
        keys = f" of {', '.join(map(str, output))}" if isinstance(output, Mapping) else ""
        return "None" if output is None else f"a {type(output).__name__}{keys}"

    return ", ".join(map(one, _several(outputs)))
