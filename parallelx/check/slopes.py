"""Judges a hand-written backward by the slope of its own forward, on the inputs and the gradient that the script had.

It needs no reference, so it also reaches the kernels of a subclass and of the script's own loss.
"""

import contextlib
import functools
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from parallelx.check.pickling import is_from
from parallelx.check.record import Slope
from parallelx.utils.trees import leaves, tensors

# Their functions move or recompute values, or are judged by the plain model.
_TRUSTED = ("torch", "transformers", "deepspeed", "bitsandbytes", "parallelx")
_CUSTOM_OPERATORS = ("torch._library",)
_MOST_IN_A_STEP, _DIRECTIONS = 16, 4
# The steps to try, as shares of an input's size. A kernel may round to float32 or to 16 bits inside.
_STEPS = (1e-3, 1e-6, 2e-2, 0.2)
# An error below this is rounding; and a slope that changes by more than this with the step says nothing.
_LEAST_ERROR, _MOST_UNCERTAINTY = 5e-3, 0.1


@dataclass
class _Use:
    """One application of a function, with copies of its inputs and of the gradients at its outputs."""

    name: str
    apply: Callable[..., Any]
    arguments: list[Any]
    # The places and devices of the arguments that get a gradient.
    varied: dict[int, torch.device]
    module: nn.Module | None
    # The ids of those that are parameters.
    parameters: dict[int, int]
    gradients: list[torch.Tensor | None] | None = None


class SlopeJudge:
    """Keeps a step's first use of each `autograd.Function` at each width, and judges those when the step ends."""

    def __init__(self) -> None:
        self._uses: dict[tuple, _Use] = {}

    def applying(self, kind: type, apply: Callable[..., Any], arguments: tuple) -> Any:
        if not torch.is_grad_enabled() or (is_from(kind, _TRUSTED) and not is_from(kind, _CUSTOM_OPERATORS)):
            return apply(*arguments)
        varied = {at: each.device for at, each in enumerate(arguments) if getattr(each, "requires_grad", False) is True}
        key = kind, *((at, arguments[at].shape[-1:]) for at in varied)
        # One that takes a function or a module runs that again, as checkpointing does.
        is_kernel = not any(isinstance(each, nn.Module) or hasattr(each, "__code__") for each in leaves(arguments))
        is_plain = all(type(arguments[at]) in (torch.Tensor, nn.Parameter) for at in varied)
        if not (varied and is_kernel and is_plain) or key in self._uses or len(self._uses) == _MOST_IN_A_STEP:
            return apply(*arguments)
        copies = [
            each.detach().to("cpu", copy=True) if at in varied else _own(each) for at, each in enumerate(arguments)
        ]
        parameters = {at: id(arguments[at]) for at in varied if arguments[at].is_leaf}
        use = self._uses[key] = _Use(kind.__name__, apply, copies, varied, _calling_module(), parameters)
        output = apply(*arguments)
        if node := next((each.grad_fn for each in tensors(output) if each.grad_fn), None):
            node.register_prehook(lambda given: setattr(use, "gradients", [_on_host(each) for each in given]))
        return output

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """See each function that is applied in the block, once `hook_functions` has been called."""
        _watching.append(self)
        try:
            yield
        finally:
            _watching.remove(self)

    def judge(self, names: dict[nn.Module, str], optimized: Container[int]) -> list[Slope]:
        """`optimized` has the ids of the parameters that train. A function need give others no gradient."""
        uses, self._uses = self._uses, {}
        slopes = []
        for use in (use for use in uses.values() if use.gradients):
            place = "the script's own code"
            if use.module is not None:
                kind = type(use.module).__name__
                place = f"{names[use.module]} ({kind})" if names.get(use.module) else kind
            wanted = [at for at in use.varied if at not in use.parameters or use.parameters[at] in optimized]
            with torch.enable_grad(), _without_autocast(use), _NoCollectives():
                slopes += [Slope(use.name, place, use.module in names, *_judge(use, at)) for at in wanted]
        return slopes


_watching: list[SlopeJudge] = []
# The names of the functions that the replay's plain models have applied.
applied_in_replay: set[str] = set()


def hook_functions() -> None:
    """For the replay, before any of the script's code binds a function's `apply`. A rank has a hook of its own."""
    own = inspect.getattr_static(torch.autograd.Function, "apply")

    def apply(kind: type, *arguments: Any, **keywords: Any) -> Any:
        applied_in_replay.add(kind.__name__)
        bound = functools.partial(own.__get__(None, kind), **keywords)
        return _watching[-1].applying(kind, bound, arguments) if _watching else bound(*arguments)

    torch.autograd.Function.apply = classmethod(apply)  # type: ignore[method-assign, assignment]


def _judge(use: _Use, at: int) -> tuple[Any, float, float]:
    """The outcome for one argument, with the error and its limit: from the step at which the slope is surest."""
    trials: list[tuple[float, float, _Function, float]] = []
    has_run = False
    for dtype in (torch.float64, torch.float32, None):
        with contextlib.suppress(Exception):
            function = _Function(use, at, dtype)
            if function.is_identity:
                return "meant", 0.0, 0.0
            for step in _STEPS:
                slopes = function.slopes(step)
                if (error := function.distance(slopes, function.expected)) <= _LEAST_ERROR:
                    return "measured", error, _LEAST_ERROR
                if any(slopes):
                    trials.append((function.distance(slopes, function.slopes(step / 2)), error, function, step))
            has_run = True
            break
    sure = [trial for trial in trials if trial[0] < _MOST_UNCERTAINTY]
    if not has_run or not sure:
        return "meant" if has_run else "untried", 0.0, 0.0
    uncertainty, error, function, step = min(sure, key=lambda trial: trial[0])
    # A quantiser is flat, or follows its scale alone, until a step is long enough to reach other levels.
    is_staircase = not any(function.slopes(_STEPS[1])) and step > _STEPS[0]
    limit = max(_LEAST_ERROR, 4 * uncertainty)
    if error > limit and (is_staircase or function.distance(function.slopes(step), function.slopes(_STEPS[-1])) > 0.5):
        return "meant", 0.0, 0.0
    return "measured", error, limit


class _Function:
    """The outputs, weighted by the gradients that they got, as a function of one argument. It runs in `dtype`."""

    def __init__(self, use: _Use, at: int, dtype: torch.dtype | None) -> None:
        self._use, self._at, self._dtype = use, at, dtype
        self._point = use.arguments[at].to(use.varied[at], dtype)
        self._size = float(self._point.double().square().mean().sqrt()) or 1.0
        leaf = self._point.clone().requires_grad_()
        outputs, weights = self._run(leaf)
        self.is_identity = all(any(_are_equal(each, given) for given in tensors(use.arguments)) for each in outputs)
        (gradient,) = torch.autograd.grad(outputs, leaf, weights, materialize_grads=True)
        self._norm = float(gradient.double().norm())
        self.expected = [float((gradient.double() * self._direction(number)).sum()) for number in range(_DIRECTIONS)]

    def slopes(self, step: float) -> list[float]:
        def value(number: int, sign: int) -> float:
            moved = self._point + (sign * step * self._size * self._direction(number)).to(self._point.dtype)
            pairs = zip(*self._run(moved.requires_grad_()), strict=True)
            return sum(float((each.detach().double() * weight).where(weight != 0, 0).sum()) for each, weight in pairs)

        return [(value(number, 1) - value(number, -1)) / (2 * step * self._size) for number in range(_DIRECTIONS)]

    def distance(self, one: list[float], other: list[float]) -> float:
        """As a share of the gradient's norm, which is the size of the slope in a random direction."""
        size = max(self._norm * math.sqrt(_DIRECTIONS), math.hypot(*one), math.hypot(*other))
        share = math.dist(one, other) / size if size else 0.0
        return share if math.isfinite(share) else math.inf

    def _direction(self, number: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(number)
        return torch.randn(self._point.shape, generator=generator, dtype=torch.float32, device="cpu").to(
            self._point.device
        )

    def _run(self, point: torch.Tensor) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The outputs that got a gradient, and copies of those gradients. A kernel may write into all it is given."""
        use, arguments = self._use, []
        for at, each in enumerate(use.arguments):
            if at in use.varied:
                each = (point if at == self._at else each.to(use.varied[at], self._dtype).requires_grad_()).clone()
            elif type(each) in (torch.Tensor, nn.Parameter):
                each = each.detach().to(dtype=self._dtype if each.is_floating_point() else None, copy=True)
            arguments.append(each)
        output = use.apply(*arguments)
        pairs = zip(output if isinstance(output, tuple) else [output], use.gradients or [], strict=True)
        used = [(each, weight) for each, weight in pairs if weight is not None and each.requires_grad]
        return [each for each, _ in used], [weight.to(each, copy=True) for each, weight in used]


class _NoCollectives(TorchDispatchMode):
    """Only one rank tries a function, so one that waits for the others must not run."""

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError("It communicates with other ranks.")
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def _without_autocast(use: _Use) -> Iterator[None]:
    """It also leaves the script's random numbers as they were."""
    device = next(iter(use.varied.values()))
    devices = [] if device.type == "cpu" else [device]
    with torch.autocast(device.type, enabled=False), torch.random.fork_rng(devices, device_type=device.type):
        yield


def _are_equal(output: torch.Tensor, given: torch.Tensor) -> bool:
    return output.shape == given.shape and output.equal(given.to(output))


def _own(value: Any) -> Any:
    """A copy of a tensor that the kernel may write into. A frozen weight is left where it is."""
    return value.detach().clone() if type(value) is torch.Tensor else value


def _on_host(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else gradient.detach().to("cpu", copy=True)


def _calling_module() -> nn.Module | None:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "_call_impl")
    return next((frame.f_locals["self"] for frame in frames), None)
