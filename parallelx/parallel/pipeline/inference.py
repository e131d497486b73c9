"""Inference through a pipeline: each call of the model, or of its encoder, passes from stage to stage."""

import functools
import itertools
import uuid
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import Cache

from parallelx.models.structure import transformers_model
from parallelx.parallel.comm import serialize
from parallelx.parallel.comm.group import Group
from parallelx.parallel.pipeline.cache import (
    CacheFollower,
    StageCache,
    empty,
    find_caches,
    give_absent_layers_rows,
    is_divisible,
    pack_caches,
    unpack_caches,
    with_copied_caches,
)
from parallelx.parallel.pipeline.stage import Stages, Transcript
from parallelx.planning.plan import GENERATION
from parallelx.utils.hooks import forward_of
from parallelx.utils.scopes import temporarily
from parallelx.utils.trees import map_leaves

_TOWER_METHODS = ("get_image_features", "get_video_features", "get_audio_features")


class PipelineInference:
    """Replaces the model's `forward` with one that runs this rank's stages and sends their outputs on.

    Every rank calls it with the same inputs, so `generate` runs unchanged.
    """

    def __init__(self, model: nn.Module, stages: Stages, group: Group, device: torch.device) -> None:
        self.stages, self._group, self._device = stages, group, device
        self.last_rank = stages.plan.stages[-1].rank
        self._model = model
        self._name = uuid.uuid4().hex
        config: Any = model.config
        self._caches_by_default = bool(getattr(config.get_text_config(decoder=True), "use_cache", False))
        self._layer_types = list(getattr(config.get_text_config(decoder=True), "layer_types", None) or ())
        self._unshared_cache: Any = None
        self._broadcasts = True
        self._only: tuple[int, Transcript] | None = None
        # PEFT's `generate` goes straight to the transformers model inside it.
        entries = {model: "", transformers_model(model): ""}
        if stages.plan.encoder:
            entries[model.get_submodule(stages.plan.encoder)] = stages.plan.encoder
        for module, entry in entries.items():
            staged = functools.partial(self._enter, entry, forward_of(module))
            module.forward = functools.update_wrapper(staged, module.forward)
        # `generate` also calls the image, video and audio towers on their own.
        for module, name in itertools.product(model.modules(), _TOWER_METHODS):
            if hasattr(type(module), name):
                method = getattr(module, name)
                vars(module)[name] = functools.update_wrapper(functools.partial(self._enter_tower, method), method)

    def forward(self, inputs: dict[str, Any]) -> Any | None:
        """Run the model without broadcasting its output.

        Returns the output on the last stage, and None on the others, which are then free to start on the next inputs.
        """
        with temporarily(self, _broadcasts=False):
            return self._model(**inputs)

    def run_stage(self, stage: int, received: Transcript, inputs: dict[str, Any]) -> Any:
        """Run one stage and send nothing. It goes through the model's `__call__`, so that FSDP's hooks see it."""
        with temporarily(self, _only=(stage, received)):
            return self._model(**inputs)

    def run_stages(self, run: Callable[[int, Transcript], Any]) -> Any | None:
        """Call `run` for each of this rank's stages in turn, with what the stage before returned."""
        ranks = [stage.rank for stage in self.stages.plan.stages]
        carried: Any = {}
        for stage in self.stages.own:
            if stage > 0 and ranks[stage - 1] != self._group.rank:
                carried = serialize.receive(self._group, ranks[stage - 1], self._device)
            carried = run(stage, carried)
            if stage == self.stages.last:
                return carried
            if ranks[stage + 1] != self._group.rank:
                serialize.send(self._group, carried, ranks[stage + 1])
        return None

    def share(self, output: Any, cache: Cache | None = None) -> Any:
        """Broadcast the last stage's output, and put each rank's own cache in it: by default the last `forward`'s."""
        if cache is None:
            cache = self._unshared_cache
        self._unshared_cache = None
        return _with_cache(self._broadcast(output), cache)

    def _enter(self, entry: str, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        if self.stages.running:
            with self.stages.inside(entry):
                return forward(*args, **kwargs)
        if self._only:
            return self.stages.run(*self._only, lambda: forward(*args, **kwargs))
        caches = find_caches((args, kwargs))
        uses_cache = self._caches_by_default if kwargs.get("use_cache") is None else kwargs["use_cache"]
        may_make_cache = uses_cache and not caches and not entry
        if (extra := self.stages.plan.generation_inputs) and all(kwargs.get(name) is not None for name in extra):
            entry = GENERATION
        if len(caches) == 1 and isinstance(caches[0], Cache) and self._known(caches[0]).divisible:
            output = self._run_with_own_layers(entry, functools.partial(forward, *args, **kwargs), caches[0])
            if self._known(caches[0]).divisible:
                return output
        if caches or may_make_cache:
            return self._run_with_whole_state(entry, forward, (args, kwargs))
        self._remember(None)
        output = self.run_stages(
            lambda stage, received: self.stages.run(stage, received, lambda: forward(*args, **kwargs), entry)
        )
        return self.share(output) if self._broadcasts else output

    def _enter_tower(self, method: Callable, /, *args: Any, **kwargs: Any) -> Any:
        if self.stages.running:
            return method(*args, **kwargs)
        call = functools.partial(method, *args, **kwargs)
        # The plan knows only what the model's `forward` reads of a tower's outputs.
        with temporarily(self.stages, sends_everything=True):
            return self._broadcast(self.run_stages(lambda stage, received: self.stages.run(stage, received, call)))

    def _run_with_own_layers(self, entry: str, forward: Callable[[], Any], cache: Any) -> Any:
        """Run the stages with a cache that is divided by layer.

        Each stage fills its own layers, and passes on how far it got with those that others read.
        """
        known = self._known(cache)
        earlier = known.snapshot(cache) if len(self.stages.own) > 1 else {}
        before = known.progress(cache)
        is_first = not known.static_layers and not any(each.has_begun for each in before.values())

        def run(stage: int, received: Any) -> Any:
            transcript, reported, divisible = received or ({}, {}, True)
            if stage == self.stages.own[0]:
                carried = self.stages.run(stage, transcript, forward, entry)
            else:
                with known.rewound(cache, {index: earlier[index] for index in reported}):
                    carried = self.stages.run(stage, transcript, forward, entry)
            if is_first:
                divisible = divisible and is_divisible(cache)
            return carried, known.updates(cache, before, stage) | reported, divisible

        output, *updates = self.run_stages(run) or (None, None, None)
        shared, reported, known.divisible = self._broadcast((output if self._broadcasts else None, *updates))
        if known.divisible:
            known.catch_up(cache, reported, self._device)
            if is_first:
                give_absent_layers_rows(cache, self._device)
        else:
            # The model has added layers of its own kind, which may read any other. The call starts again, undivided.
            empty(cache)
        self._remember(cache)
        return _with_cache(shared, cache) if self._broadcasts else output

    def _run_with_whole_state(self, entry: str, forward: Callable, arguments: tuple[tuple, dict[str, Any]]) -> Any:
        """Run the stages with a cache or state of the model's own kind or making, which every rank gets whole."""

        def run(stage: int, received: Any) -> Any:
            transcript, packed = received or ({}, None)
            # Every stage starts from the caches as the call found them.
            args, kwargs = with_copied_caches(arguments) if len(self.stages.own) > 1 else arguments
            follower = CacheFollower(next(reversed(transcript), None), packed, self._device)
            carried = self.stages.run(stage, transcript, lambda: forward(*args, **kwargs), entry, follower)
            if stage == self.stages.last:
                return pack_caches(carried, find_caches((args, kwargs)))
            return carried, follower.packed()

        output = unpack_caches(self._broadcast(self.run_stages(run)), find_caches(arguments), self._device)
        cache = next(iter(find_caches((arguments, output))), None)
        if isinstance(cache, Cache) and not find_caches(arguments):
            cache.stage_cache = StageCache(cache, self._name, self._layer_types)
        self._remember(cache)
        return output if self._broadcasts or self._group.rank == self.last_rank else None

    def _known(self, cache: Cache) -> StageCache:
        return StageCache.of(cache, self._name, self._layer_types)

    def _remember(self, cache: Any) -> None:
        """Keep the cache of an output that is not shared yet, for `share` to put in it."""
        self._unshared_cache = None if self._broadcasts else cache

    def _broadcast(self, tree: Any) -> Any:
        return serialize.broadcast(self._group, tree, self.last_rank, self._device)


def _with_cache(output: Any, cache: Any) -> Any:
    return map_leaves(lambda leaf: cache if isinstance(leaf, serialize.Local | Cache) else leaf, output)
