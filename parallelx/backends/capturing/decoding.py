"""Stands in for a model's `forward` in `generate`'s decoding steps, with the operators of one captured step."""

import functools
from typing import Any

import torch
from transformers import StaticLayer, StaticSlidingWindowLayer

from parallelx.backends.capturing.operators import Capture, is_plain
from parallelx.backends.capturing.program import Program
from parallelx.backends.compiling.compiler import Compiler
from parallelx.backends.kept_cache import KeptCache
from parallelx.models.structure import transformers_model
from parallelx.parallel.matmul.linear import DEFAULT_SHAPE
from parallelx.parallel.model import ParallelModel
from parallelx.utils.hooks import forward_of, replace_forward
from parallelx.utils.scopes import temporarily
from parallelx.utils.trees import leaves, map_tensors, tensors

# The prompt gives the first token. Of the steps after it one warms up, one is captured, and one proves the capture.
TOKENS_TO_CAPTURE = 4


class CapturedDecoding:
    """Captures a decoding step during a short `generate` with a static cache, and runs it in all later ones.

    The operators, or a `compiler`'s kernels, stand for `forward` only if its Python would take the same path again. So
    the step must read no tensor's value and set no attribute, and is used only on the same shapes and the same cache.

    The step after the captured one runs both ways, and must give the same bits. So does every step of a generation in
    which the model is not as it was, such as one that the verdict watches through hooks. On any difference the
    capture is dropped. Tensor ranks run the same steps, and decide together.
    """

    def __init__(self, parallel: ParallelModel, compiler: Compiler | None, length: int) -> None:
        """`length` is that of a prompt with all its new tokens."""
        model = transformers_model(parallel.module)
        self._parallel, self._model, self._group = parallel, model, parallel.mesh.tensor.host
        self._forward, self._compiler = forward_of(model), compiler
        self._kept = KeptCache.keep(model, self._start_generation)
        self._length, self._step = length, 0
        self.program: Program | None = None
        self._is_dropped = False
        self._inputs: dict[str, Any] = {}
        self._signature: list[Any] = []
        self._state: list[Any] = []
        self._runs_both_ways = True

        @functools.wraps(self._forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            has_kept_cache = self._kept.cache is not None and any(
                value is self._kept.cache for value in kwargs.values()
            )
            if args or self._is_dropped or not has_kept_cache or (compiler and compiler.is_eager):
                return self._forward(*args, **kwargs)
            return self._next_step(kwargs)

        self._undo = replace_forward(model, forward)

    def generate(self, arguments: dict[str, Any]) -> Any:
        """The whole logits are gathered, so that a timed step is the one that was checked."""
        with temporarily(self._parallel, gathers_logits=True):
            return self._parallel.generate_rows(arguments | {"cache_implementation": "static"}, gather=True)

    def drop(self, obstacle: str) -> None:
        """Run the model's own `forward` from now on, and say why in the rank's log."""
        if not self._is_dropped:
            print(f"The decoding step is not captured: {obstacle}.")
        self.program, self._is_dropped = None, True

    def close(self) -> None:
        """Leave the model as it was."""
        self._undo.close()
        self._kept.release(self._start_generation)

    @property
    def _layers(self) -> list[Any]:
        assert self._kept.cache is not None
        return self._kept.cache.layers

    def _start_generation(self) -> None:
        self._step = 0
        if self._compiler:
            self._compiler.expect_prompt()
        # A sliding window's layer counts its positions in Python. A full one gives the same, under the same mask.
        layers = self._layers
        if any(type(layer) is StaticSlidingWindowLayer for layer in layers):
            layers[:] = [StaticLayer(self._length) if isinstance(layer, StaticLayer) else layer for layer in layers]

    def _next_step(self, inputs: dict[str, Any]) -> Any:
        step, self._step = self._step, self._step + 1
        if self.program is None:
            return self._capture(inputs) if step == 2 else self._forward(**inputs)
        if step == 1:
            self._runs_both_ways = self._on_any_rank(not _are_the_same(self._python_state(), self._state))
        if step and not _are_the_same(_signature(inputs), self._signature):
            self.drop("its inputs change their shapes from step to step")
        if step == 0 or self._is_dropped:
            return self._forward(**inputs)
        return self._run_both_ways(inputs) if self._runs_both_ways else self._run(inputs)

    def _capture(self, inputs: dict[str, Any]) -> Any:
        with torch.inference_mode(False):
            self._inputs = map_tensors(torch.clone, inputs)
        self._signature, self._state = _signature(inputs), self._python_state()
        capture = Capture()
        with self._compiler.capturing(capture) if self._compiler else capture.running():
            output = self._forward(**self._inputs)
        obstacle = capture.obstacle
        if not _are_the_same(self._python_state(), self._state):
            obstacle = obstacle or "a step changes an attribute of the model or of its cache"
        if not all(map(is_plain, tensors(output))):
            obstacle = obstacle or "the model returns a tensor that is not a plain dense tensor"
        if self._on_any_rank(obstacle is not None):
            self.drop(obstacle or "another rank cannot capture it")
        else:
            self.program = Program(capture.operators, map_tensors(capture.view_of, output))
        return output

    def _run(self, inputs: dict[str, Any]) -> Any:
        assert self.program is not None
        for own, given in zip(tensors(self._inputs), tensors(inputs), strict=True):
            own.copy_(given)
        self.program.run()
        return map_tensors(torch.clone, self.program.output)

    def _run_both_ways(self, inputs: dict[str, Any]) -> Any:
        """Run the operators, undo what they wrote, and run `forward`. Its output is the one returned."""
        assert self.program is not None
        held = (each for each in tensors(self._state) if not isinstance(each, torch.nn.Parameter))
        state = [_bytes_of(each) for each in {each.untyped_storage() for each in held} & self.program.written]
        before = [each.clone() for each in state]
        captured = self._run(inputs)
        for memory, kept in zip(state, before, strict=True):
            after = memory.clone()
            memory.copy_(kept)
            kept.copy_(after)
        output = self._forward(**inputs)
        ours, theirs = [*tensors(captured), *before], [*tensors(output), *state]
        if self._on_any_rank(len(ours) != len(theirs) or not all(map(torch.equal, ours, theirs))):
            self.drop("its operators did not give the same bits as the model")
        return output

    def _on_any_rank(self, holds: bool) -> bool:
        return bool(self._group.all_reduce(torch.tensor([float(holds)], device="cpu")))

    def _python_state(self) -> list[Any]:
        """The attributes of the modules and the cache. The model's own hooks run outside its `forward`."""
        state: list[Any] = []
        for holder in [*self._model.modules(), self._kept.cache, *self._layers]:
            for name, value in vars(holder).items():
                if isinstance(value, dict):
                    if value and not (holder is self._model and name.startswith("_forward_")):
                        state += value.values()
                elif isinstance(value, list):
                    state += value
                elif name != DEFAULT_SHAPE:
                    state.append(value)
        return state


def _signature(inputs: dict[str, Any]) -> list[Any]:
    """All that Python can learn of a step's inputs without reading a tensor's values."""
    described = ((each.shape, each.dtype) if isinstance(each, torch.Tensor) else each for each in leaves(inputs))
    return [*inputs, *described]


def _are_the_same(values: list[Any], others: list[Any]) -> bool:
    return len(values) == len(others) and all(map(_is_the_same, values, others))


def _is_the_same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if isinstance(one, tuple) and isinstance(other, tuple):
        return _are_the_same(list(one), list(other))
    return isinstance(one, int | float | str) and type(one) is type(other) and one == other


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
