"""A new model's first weights, from its own initialiser, without the whole model ever being in memory."""

import collections
import copy
import functools
import zlib
from typing import Any

import torch

from parallelx.errors import UserError
from parallelx.models.meta import build_meta_model
from parallelx.models.spec import ModelSpec
from parallelx.models.structure import aliases, ancestors, assign, lookup, owner
from parallelx.models.weights import WeightSource


class InitialWeights(WeightSource):
    """Initialises one module at a time, each from a seed of its own. So every rank of any layout draws the same."""

    def __init__(self, spec: ModelSpec) -> None:
        self._model, self._seed = spec.meta_model(torch.float32), spec.seed
        # A model is initialised before it is tied, so of a tied pair only the one that is kept counts.
        self._kept = {
            name: [alias for alias in names if alias not in self._model.all_tied_weights_keys] or names
            for name, names in aliases(self._model).items()
        }
        self._members = collections.defaultdict(list)
        for name in self._kept:
            self._members[self._module_of(name)].append(name)
        self._drawn: dict[str, torch.Tensor] = {}
        # transformers' initialisers pass over whatever has this mark.
        for each in [*self._model.modules(), *self._model.parameters()]:
            each._is_hf_initialized = True

    def __contains__(self, name: str) -> bool:
        return name in self._kept

    def read(self, name: str) -> torch.Tensor:
        if name not in self._drawn:
            self._drawn.clear()
            self._drawn = self._draw(self._module_of(name))
        whole = self._drawn.pop(name)
        if whole.ndim < 2 and whole.isnan().any():
            whole = lookup(self._with_vectors, name).detach()
        if whole.sum().isnan():
            raise UserError(
                f"{type(self._model).__name__}._init_weights does not initialise {name}, so a meta model has no values "
                "for it. Give that parameter values on the CPU, or build the whole model there."
            )
        return whole

    @functools.cached_property
    def _with_vectors(self) -> Any:
        """The model with real 1-d parameters, since some give a bias or a scale its value only in the constructor."""
        construct = functools.partial(type(self._model)._from_config, copy.deepcopy(self._model.config))
        return build_meta_model(construct, torch.float32, self._seed, keep_vectors=True)

    def _module_of(self, name: str) -> str:
        return self._kept[name][0].rpartition(".")[0]

    def _draw(self, module: str) -> dict[str, torch.Tensor]:
        model, members = self._model, self._members[module]
        empty = {alias: lookup(model, alias) for name in members for alias in self._kept[name]}
        for name in members:
            assign(model, self._kept[name], torch.full(lookup(model, name).shape, torch.nan, dtype=torch.float32))
        # A block may initialise its layers' weights again, at a scale of its own.
        for path in {"", *(path for alias in empty for path in ancestors(alias.rpartition(".")[0]))}:
            model.get_submodule(path)._is_hf_initialized = False
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(zlib.crc32(f"{self._seed} {module}".encode()))
            model.initialize_weights()
        drawn = {name: lookup(model, self._kept[name][0]).detach() for name in members}
        for alias, parameter in empty.items():
            setattr(*owner(model, alias), parameter)
        return drawn
