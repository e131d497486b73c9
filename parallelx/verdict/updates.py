"""Replays optimizer updates from the ranks' own weights and gradients, with the optimizer as it was built.

The state goes from each replayed update to the next, so an engine need not show its own: wrong state is found by the
steps that it causes. Where the ranks' state was recorded, it is compared, and the replay continues from it.
"""

import collections
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from parallelx.errors import Unsupported, first_line
from parallelx.result import Check, worst_of
from parallelx.utils import progress
from parallelx.utils.memory import is_out_of_memory
from parallelx.utils.optimizers import ELEMENTWISE, is_per_parameter
from parallelx.verdict.compare.tolerance import verdict_on
from parallelx.verdict.compare.updates import STATE, WEIGHTS, compare_state_entry, compare_weights, distance
from parallelx.verdict.record.step import ParameterState
from parallelx.verdict.record.tensor_file import Readers, Tensors

# These move every element by about the learning rate, and are replayed in float64. Others may compute something else
# in a wider dtype.
ADAMS = (torch.optim.Adam, torch.optim.AdamW)
# Parameters are replayed together, where the optimizer allows less than all, until they have this many elements.
_ELEMENTS_AT_ONCE = 2**21
# A change of the gradients that a smooth optimizer passes on within the limits, and that tips a discontinuous one.
_NUDGE = 2**-16
_NOISE_MULTIPLE = 4

# By parameter, and then by key.
State = dict[str, dict[str, Any]]


@dataclass
class Update:
    """One step of one optimizer. An elementwise optimizer's tensors may all be samples; any other's are whole."""

    step: int
    kind: Any
    # Makes the optimizer as it was built, with this step's settings, for these tensors in place of its parameters.
    build: Callable[[dict[str, torch.Tensor]], torch.optim.Optimizer]
    before: Readers
    # As the optimizer got them: clipped, and without a loss scale. A parameter without one must stay as it is.
    gradients: Readers
    after: Readers
    # By parameter, as far as it was recorded.
    state_before: Mapping[str, ParameterState] = field(default_factory=dict)
    state_after: Mapping[str, ParameterState] = field(default_factory=dict)


@dataclass
class UpdateVerdict:
    # `weights`, and `optimizer state` if any was recorded. Each is the first that failed, or else the worst.
    checks: list[Check]
    # The first step whose weights are wrong, or else the last.
    step: int
    has_moved: bool


def judge_updates(updates: Sequence[Update]) -> UpdateVerdict:
    """Replay `updates`, which are in the order of their steps.

    Raises Unsupported if an optimizer cannot run here, or if nothing is wrong and some update cannot be decided.
    """
    checks: list[Check] = []
    has_moved = False
    for own_updates, names in _independent_parts(updates):
        replay = _Replay(checks)
        for update in own_updates:
            progress.report()
            if not replay.step(update, [name for name in names if name in update.before]):
                break
        has_moved |= replay.has_moved
    undecided = next((check for check in checks if not check.decided), None)
    if undecided and all(check.passed for check in checks):
        raise Unsupported(
            f"{undecided.detail}, so its updates cannot be told from wrong ones. Verify the rest with a deterministic "
            "optimizer, such as AdamW."
        )
    checks.sort(key=lambda check: check.step or 0)
    wrong_steps = (check.step or 0 for check in checks if check.name == WEIGHTS and not check.passed)
    by_name = ([check for check in checks if check.name == name] for name in (WEIGHTS, STATE))
    last = max((update.step for update in updates), default=0)
    return UpdateVerdict([worst_of(each) for each in by_name if each], next(wrong_steps, last), has_moved)


def _independent_parts(updates: Sequence[Update]) -> Iterator[tuple[list[Update], list[str]]]:
    """Each kind of optimizer's updates, with as few of its parameters at a time as is known to give the same."""
    by_kind = collections.defaultdict(list)
    for update in updates:
        by_kind[update.kind].append(update)
    for kind, own_updates in by_kind.items():
        readers = {name: read for update in own_updates for name, read in update.before.items()}
        names, elements = [], 0
        for name, read in readers.items():
            names.append(name)
            elements += read().numel()
            if elements >= _ELEMENTS_AT_ONCE and is_per_parameter(kind):
                yield own_updates, names
                names, elements = [], 0
        yield own_updates, names


@dataclass
class _Outcome:
    weights: Tensors
    state: State
    # Adam's learning rates.
    rates: dict[str, float] = field(default_factory=dict)


class _Replay:
    """Some parameters of one optimizer, from step to step."""

    def __init__(self, checks: list[Check]) -> None:
        self._checks = checks
        self._state: State = {}
        self._is_random = False
        self.has_moved = False

    def step(self, update: Update, names: list[str]) -> bool:
        """Replay and compare one update. Returns whether its weights are right, so that the next can be judged."""
        if not names:
            return True
        before = {name: update.before[name]() for name in names}
        after = {name: update.after[name]() for name in names if name in update.after}
        for name in names:
            if name not in after or after[name].shape != before[name].shape:
                return self._add(update, Check(WEIGHTS, False, None, None, name, "it is missing or has another shape"))
        self.has_moved = self.has_moved or any(not after[name].equal(before[name]) for name in names)
        self._follow(update, update.state_before, names, [])
        expected = take_step(update, before, self._state)
        check = compare_weights(before, after, expected.weights, expected.rates)
        noise_runs = []
        if update.kind not in ELEMENTWISE and not (check.passed and _agrees(update.state_after, expected.state)):
            self._is_random = self._is_random or _is_random(update, before, self._state, expected)
            if not self._is_random:
                noise_runs = [take_step(update, before, self._state, 1 + nudge) for nudge in (_NUDGE, -_NUDGE)]
                check = worst_of([_compare_with_noise(name, before, after, expected, noise_runs) for name in names])
        self._state |= expected.state
        if not self._add(update, check):
            return False
        self._follow(update, update.state_after, names, noise_runs)
        return True

    def _follow(
        self, update: Update, recorded: Mapping[str, ParameterState], names: list[str], noise_runs: list[_Outcome]
    ) -> None:
        """Compare the ranks' state with the replayed one, and continue from theirs where it is right and all there."""
        for name in filter(recorded.__contains__, names):
            actual, expected = recorded[name], self._state.get(name, {})
            checks = list(_compare_state(name, actual, expected, noise_runs))
            is_right = not checks or self._add(update, worst_of(checks))
            # Before the first update there is no other state to start from.
            if actual.tensors is not None and (is_right or not expected):
                self._state[name] = actual.counters | {key: read() for key, read in actual.tensors.items()}

    def _add(self, update: Update, check: Check) -> bool:
        kind = update.kind.__name__
        # Chance explains an error of some size, but not a wrong count or a missing tensor.
        if not check.passed and self._is_random and check.error is not None:
            detail = f"{kind} draws random numbers, as stochastic rounding does"
            check = Check(check.name, True, None, None, detail=detail, decided=False)
        elif not check.passed and check.name == WEIGHTS:
            wrong = f"the update of step {update.step} is wrong"
            check.detail = f"{wrong}; {check.detail}" if check.detail else wrong
        elif not check.passed:
            check.detail = check.detail or f"it is not what {kind} computes from the gradients"
        elif not check.decided:
            check.detail = f"{kind} magnifies its gradients' rounding errors to the size of a whole step"
        self._checks.append(dataclasses.replace(check, step=update.step))
        return check.passed


def take_step(update: Update, before: Tensors, state: State, gradient_factor: float = 1.0) -> _Outcome:
    """Take the step on copies of the weights and the state."""
    parameters: dict[str, torch.Tensor] = {}
    for name, weight in before.items():
        is_wide = update.kind in ADAMS and weight.itemsize > 2
        parameter: torch.Tensor = torch.nn.Parameter(weight.to(torch.float64 if is_wide else None, copy=True))
        parameters[name] = parameter
        gradient = update.gradients[name]() if name in update.gradients else None
        # One of another shape has failed the check of the gradients.
        if gradient is not None and gradient.shape == weight.shape:
            parameter.grad = gradient.to(parameter.dtype) * gradient_factor
    if all(parameter.grad is None for parameter in parameters.values()):
        return _Outcome(before, {name: state[name] for name in parameters if name in state})
    rates: dict[str, float] = {}
    names = {parameter: name for name, parameter in parameters.items()}
    try:
        optimizer = update.build(parameters)
        for group in optimizer.param_groups:
            choose_kernel(update.kind, group)
            if update.kind in ADAMS:
                rates |= {names[each]: float(group["lr"]) for each in group["params"]}
        for name, parameter in parameters.items():
            if state.get(name):
                entries = state[name].items()
                optimizer.state[parameter] = {key: _copy(update.kind, key, each, parameter) for key, each in entries}
        optimizer.step()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise Unsupported(f"{update.kind.__name__} cannot be replayed on the CPU ({first_line(error)}).") from error
    weights = {name: parameter.detach() for name, parameter in parameters.items()}
    return _Outcome(weights, {name: optimizer.state.get(each, {}) for name, each in parameters.items()}, rates)


def choose_kernel(kind: Any, group: dict[str, Any]) -> None:
    """Set a group to run on the CPU. 16-bit weights keep the ranks' kernel, since they must round alike."""
    if "capturable" in group:
        group["capturable"] = False
    if kind in ADAMS and all(parameter.itemsize > 2 for parameter in group["params"]):
        group.update(fused=True, foreach=None)


def _copy(kind: Any, key: str, value: Any, parameter: torch.Tensor) -> Any:
    """Only the state of torch's elementwise optimizers is converted: it may come from an engine's own kernel."""
    if kind in ELEMENTWISE and key == "step":
        return torch.tensor(float(value))
    if not isinstance(value, torch.Tensor):
        return copy.deepcopy(value)
    return value.to(parameter.dtype if kind in ELEMENTWISE and value.ndim else None, copy=True)


def _agrees(recorded: Mapping[str, ParameterState], expected: State) -> bool:
    names = recorded.keys() & expected.keys()
    return all(check.passed for name in names for check in _compare_state(name, recorded[name], expected[name], []))


def _compare_state(
    name: str, actual: ParameterState, expected: dict[str, Any], noise_runs: list[_Outcome]
) -> Iterator[Check]:
    count = float(actual.counters.get("step", 0))
    if "step" in expected and count != float(expected["step"]):
        yield Check(STATE, False, None, None, f"step.{name}", f"it is {count:g}, not {float(expected['step']):g}")
    elif actual.is_miscounted:
        yield Check(STATE, False, None, None, f"step.{name}", f"it is {count:g}, not the number of updates so far")
    elif "step" in expected:
        yield Check(STATE, True, 0, 0)
    for key, value in expected.items():
        if key != "step" and actual.tensors is not None and _is_comparable(value, actual):
            found = actual.tensors[key]() if key in actual.tensors else actual.counters.get(key)
            noise = max((distance(run.state.get(name, {}).get(key, value), value) for run in noise_runs), default=0.0)
            yield compare_state_entry(f"{key}.{name}", found, value, _NOISE_MULTIPLE * noise)


def _is_comparable(value: Any, actual: ParameterState) -> bool:
    """Each device's kernel picks quantised codes in its own way."""
    if isinstance(value, torch.Tensor):
        return value.is_floating_point() or actual.is_from_cpu
    return isinstance(value, int | float)


def _compare_with_noise(
    name: str, before: Tensors, after: Tensors, expected: _Outcome, noise_runs: list[_Outcome]
) -> Check:
    """Compare one parameter. Where the optimizer fails against itself after a nudge, the limit comes from that.

    Lion's sign and Muon's 16-bit iteration turn the last bit of a gradient into a large change.
    """
    weight = {name: expected.weights[name]}
    check = compare_weights(before, after, weight, {})
    if check.passed or all(compare_weights(before, run.weights, weight, {}).passed for run in noise_runs):
        return check
    change = max(distance(weight[name], before[name]), 1e-30)
    limit = _NOISE_MULTIPLE * max(distance(run.weights[name], weight[name]) for run in noise_runs) / change
    noisy = verdict_on(WEIGHTS, distance(after[name], weight[name]) / change, limit, name)
    return dataclasses.replace(noisy, decided=limit < 1) if noisy.passed else check


def _is_random(update: Update, before: Tensors, state: State, expected: _Outcome) -> bool:
    """Whether the step draws from one of torch's generators, or gives other weights the second time."""
    with _DrawDetector() as detector:
        again = take_step(update, before, state)
    same = (torch.allclose(again.weights[name], each, 0, 0, equal_nan=True) for name, each in expected.weights.items())
    return detector.has_drawn or not all(same)


class _DrawDetector(TorchDispatchMode):
    has_drawn = False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        self.has_drawn |= torch.Tag.nondeterministic_seeded in func.tags
        return func(*args, **kwargs or {})
