"""`deepspeed.initialize`: ZeRO on the data axis and AutoTP on the tensor axis."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from parallelx.backends.deepspeed.settings import DeepSpeedSettings, save_config
from parallelx.backends.engine import BaseEngine, refusing
from parallelx.errors import Unsupported
from parallelx.jobs.job import Job
from parallelx.models.structure import ancestors, block_names, owner
from parallelx.models.weights import weights_of
from parallelx.parallel.mesh import Mesh
from parallelx.parallel.placement import Placement
from parallelx.parallel.training.optimizer import INITIAL_LOSS_SCALE, build_optimizer
from parallelx.planning.plan import Plan
from parallelx.utils.scopes import temporarily

Select = Callable[[Any], torch.Tensor | None]


class TrainingEngine(BaseEngine):
    """One rank of a model that `deepspeed.initialize` has wrapped."""

    title, advice = "DeepSpeed", "try backend=torch"
    # The process groups of an axis that DeepSpeed does not make by itself.
    mpu: Any = None

    def __init__(self, deepspeed: Any, job: Job, mesh: Mesh, settings: DeepSpeedSettings, model: Any) -> None:
        super().__init__(job, mesh, model)
        self.deepspeed = deepspeed
        self._shapes = {name: getattr(each, "ds_shape", each.shape) for name, each in model.named_parameters()}
        self._norm = math.nan
        module, config = self.module(), settings.for_initialize(job)
        self._uses_cpu_adam = settings.compiled_ops and "offload_optimizer" in config["zero_optimization"]
        save_config(job, config)
        if job.config.compile.name != "none" and mesh.layout.zero == 3:
            # ZeRO-3 then gathers a block's weights at once, with no hooks inside it to break the graph.
            for block in block_names(model):
                deepspeed.utils.set_z3_leaf_module(model.get_submodule(block), True)
        with refusing(f"{self.title} cannot start on {type(model).__name__}", self.advice):
            # A function, since AutoTP replaces the parameters that an optimizer made now would hold.
            self.wrapper, *_ = deepspeed.initialize(
                model=module, optimizer=self._make_optimizer if job.trains else None, config=config, mpu=self.mpu
            )
        scaler = getattr(self.wrapper.optimizer, "torch_autocast_gradscaler", None)
        self._scaler = self.wrapper.torch_autocast_z0_gradscaler or scaler
        if self._scaler:
            # It has no setting for where this scale starts.
            self._scaler.load_state_dict(self._scaler.state_dict() | {"scale": INITIAL_LOSS_SCALE})
        self._watch_clipping()
        self.set_training(False)

    def module(self) -> nn.Module:
        """The module to pass to `deepspeed.initialize`."""
        return self.model

    def backward(self, loss: torch.Tensor, *, is_last: bool) -> None:
        self.wrapper.backward(loss * self.wrapper.gradient_accumulation_steps())
        if self._scaler:
            self.loss_scale = self._scaler.get_scale()
        if not is_last:
            # Only counts the part.
            self.wrapper.step()

    def update(self) -> float:
        self.wrapper.step()
        return self.gradient_norm()

    def gradient_norm(self) -> float:
        """The norm that DeepSpeed itself clipped the last step by."""
        norm = self.wrapper.get_global_grad_norm()
        return float(self._norm if norm is None else norm)

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        def gathered(parameter: Any) -> torch.Tensor:
            with self.deepspeed.zero.GatheredParameters([parameter]):
                return parameter.data.clone() if hasattr(parameter, "ds_id") else parameter.data

        self._release()
        return self._whole(gathered)

    def gradients(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self._whole(self.gradient)

    def gradient(self, parameter: Any) -> torch.Tensor | None:
        return self.deepspeed.utils.safe_get_full_grad(parameter) if parameter.requires_grad else None

    def held_parameters(self) -> list[torch.Tensor]:
        """The parameters and their ZeRO-3 shards. ZeRO-3 keeps a shard beside its parameter, which is then empty."""
        self._release()
        parameters = list(self.model.parameters())
        return [each.data for each in parameters] + [each.ds_tensor for each in parameters if hasattr(each, "ds_id")]

    def _make_optimizer(self, parameters: Any) -> torch.optim.Optimizer:
        parameters = [each for each in parameters if each.requires_grad]
        if self._uses_cpu_adam:
            self.optimizer = self.deepspeed.ops.adam.DeepSpeedCPUAdam(parameters, **self.job.adamw)
        else:
            self.optimizer = build_optimizer(parameters, self.job.adamw)
        return self.optimizer

    def _watch_clipping(self) -> None:
        """Patch DeepSpeed's `clip_grad_norm_` to record the norm, which it drops when there is no ZeRO.

        The patch is global, but this process has no other engine.
        """
        runtime = self.deepspeed.runtime.engine
        clip = runtime.clip_grad_norm_

        def watched(*args: Any, **kwargs: Any) -> Any:
            self._norm = clip(*args, **kwargs)
            return self._norm

        runtime.clip_grad_norm_ = watched

    def _release(self) -> None:
        """Free the gathered weights that ZeRO-3 keeps because it expects to need them again."""
        if self.wrapper.zero_optimization_partition_weights():
            self.wrapper.empty_partition_cache()

    def _whole(self, select: Select) -> Iterator[tuple[str, torch.Tensor]]:
        for name, shape in self._shapes.items():
            module, attribute = owner(self.model, name)
            parameter = getattr(module, attribute)
            value = select(parameter)
            if value is None:
                continue
            if hasattr(module, "gather_params"):
                value = _join_tensor_shards(module, parameter, value)
            elif isinstance(module, nn.Embedding) and value.shape != shape:
                # AutoTP slices T5's position bias by head, and leaves a plain embedding that cannot join itself.
                widths = self.mesh.tensor.gather_objects(value.shape[1])
                value = torch.cat(self.mesh.tensor.gather_uneven(value, 1, widths), 1)
            yield name, value


def _join_tensor_shards(layer: Any, parameter: nn.Parameter, shard: torch.Tensor) -> torch.Tensor:
    """Gather the whole tensor from `shard`, which is sharded like `parameter`.

    An AutoTP layer can only gather its own parameters, in place, so `shard` stands in for one meanwhile.
    """
    with temporarily(parameter, data=shard.to(parameter.dtype)):
        layer.gather_params([each if each is parameter else None for each in layer.parameters(recurse=False)])
        return parameter.data


def partitioned_model(deepspeed: Any, job: Job, mesh: Mesh, config: dict[str, Any]) -> Any:
    """The model as `zero.Init` leaves it. Each parameter is partitioned before the next is read.

    `deepspeed.initialize` would move a plain model to the device whole, and only then partition it.
    """
    model = job.model.meta_model(job.weight_dtype)
    placement = Placement(model, Plan(), mesh)
    weights = weights_of(job.model, model, job.scratch)
    placement.load_buffers(weights)
    first: Any = None
    for name in placement.places:
        placement.load([name], weights)
        parameter = placement.parameter(name)
        with refusing(f"DeepSpeed's ZeRO-3 cannot partition {type(model).__name__}"):
            if first is None:
                first = parameter
                deepspeed.zero.Init(nn.ParameterList([first]), config_dict_or_path=config)
            else:
                first.convert_to_zero_parameters([parameter])
    return model


def check_autoep(job: Job) -> None:
    layout = job.config.parallel
    if layout.zero or layout.world_size != layout.data:
        raise Unsupported("DeepSpeed's AutoEP runs here on the data axis alone, without ZeRO; use backend=torch.")


class AutoEPEngine(TrainingEngine):
    title = "DeepSpeed's AutoEP"
    shards_weights = True

    def __init__(self, deepspeed: Any, job: Job, mesh: Mesh, settings: DeepSpeedSettings, model: Any) -> None:
        self._before = dict(model.named_parameters())
        super().__init__(deepspeed, job, mesh, settings, model)
        self._layers = {name: each for name, each in model.named_modules() if hasattr(each, "_is_autoep_layer")}
        # Only those that it has kept, so that the whole experts are freed.
        kept = set(model.parameters())
        self._before = {name: parameter for name, parameter in self._before.items() if parameter in kept}
        if not self._layers:
            raise Unsupported(f"{self.title} finds no experts in {type(model).__name__}; use backend=torch.")

    def computes(self, module: str) -> bool:
        return self._layers.keys().isdisjoint(list(ancestors(module))[1:])

    def _whole(self, select: Select) -> Iterator[tuple[str, torch.Tensor]]:
        for name in self._shapes:
            parts = [select(each) for each in self._parts(name)]
            if values := [part for part in parts if part is not None]:
                is_spread = name not in self._before and ".experts." in name
                yield name, self.mesh.expert.all_gather(torch.cat(values, 1)).flatten(0, 1) if is_spread else values[0]

    def _parts(self, name: str) -> list[torch.Tensor]:
        """What stands for the plain model's parameter `name` on this rank."""
        if name in self._before:
            return [self._before[name]]
        layer = next(self._layers[outer] for outer in ancestors(name) if outer in self._layers)
        experts, gate = layer.experts, layer.router.gate
        known = {"gate_up_proj": [experts.w1, experts.w3], "down_proj": [experts.w2]}
        known |= {"weight": [gate.weight], "bias": [gate.bias]}
        if (key := name.rpartition(".")[2]) not in known:
            raise Unsupported(f"parallelx cannot tell what {self.title} has made of {name}; use backend=torch.")
        return known[key]
