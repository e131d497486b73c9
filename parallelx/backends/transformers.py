"""transformers' own tensor, pipeline and FSDP paths, as `from_pretrained(distributed_config=...)` sets them up."""

import copy
import dataclasses
import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from filelock import FileLock
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from parallelx.backends.base import Backend
from parallelx.backends.engine import BaseEngine, refuse_plan_or_resume, refuse_shared_gpu, refusing, task_does
from parallelx.checkpoint.files import write_description, write_tensors
from parallelx.checkpoint.replacing import replacing
from parallelx.config.schema import Config, Layout
from parallelx.data.batch import ModelInputs
from parallelx.errors import ConfigError, Unsupported, UserError
from parallelx.jobs.job import Job
from parallelx.models.structure import ancestors, block_names, is_causal, stored_buffers
from parallelx.models.weights import PretrainedWeights, weights_of
from parallelx.parallel.mesh import Mesh
from parallelx.planning.plan import Plan
from parallelx.result import Check
from parallelx.utils import progress

_NAME = f"transformers {transformers.__version__}"
_UPGRADE = "Upgrade transformers, or use backend=torch."


class TransformersBackend(Backend):
    """Has transformers split the model while it loads, by the model's own `tp_plan`, `fsdp_plan` and `ep_plan`."""

    axes = frozenset({"expert"})

    def __init__(self, options: dict[str, Any] | None = None) -> None:
        """`options` are further arguments of transformers' DistributedConfig, such as `tp_plan`."""
        self._options = options or {}

    def modules(self) -> list[str]:
        return [__name__]

    def plan(self, config: Config, meta_model: Any, example: ModelInputs) -> Plan:
        layout, kind = config.parallel, type(meta_model).__name__
        refuse_plan_or_resume(config, "transformers")
        if layout.world_size > 1 and not transformers.utils.is_accelerate_available():
            raise UserError("transformers needs accelerate to split a model. Install it with: pip install accelerate")
        if layout.data > 1 and layout.zero in (1, 2):
            raise Unsupported(f"{_NAME} has parallel.zero 0 and 3 only; use backend=torch or deepspeed.")
        self._distributed_config(layout)
        for size, plan, title in ((layout.tensor, "tp_plan", "tensor"), (layout.data, "fsdp_plan", "data-parallel")):
            if size > 1 and not (getattr(meta_model, plan, None) or self._options.get(plan)):
                raise Unsupported(f"{_NAME} has no {title} plan for {kind}; backend=torch derives one.")
        if layout.pipeline > 1:
            _check_pipeline(config, meta_model)
        return Plan()

    def build(self, job: Job, mesh: Mesh) -> "TransformersEngine":
        refuse_shared_gpu(mesh, "transformers")
        if mesh.world.size > 1 and (found := torch._C._get_accelerator().type) != mesh.device.type:
            raise Unsupported(f"{_NAME} always splits onto {found} where torch finds one; use backend=torch.")
        folder, spec = _checkpoint(job), job.model
        options = spec.options(job.weight_dtype) | {"config": copy.deepcopy(spec.config), "use_kernels": False}
        if mesh.world.size > 1:
            options["distributed_config"] = self._distributed_config(mesh.layout)
        with refusing(f"{_NAME} cannot load {spec.model_class.__name__} at {mesh.layout.name}"), progress.loading():
            model = spec.model_class.from_pretrained(folder, **options)
        engine = TransformersEngine(job, mesh, model if mesh.world.size > 1 else model.to(mesh.device))
        if mesh.tensor.size > 1 or engine.shards_weights:
            engine.checks.append(check_dtensors(model, job.model.meta_model(), mesh))
        if mesh.world.size > 1:
            # FSDP needs this too: it must be entered at the root before `generate` calls an encoder.
            engine.try_forward(_NAME)
        return engine

    def _distributed_config(self, layout: Layout) -> Any:
        from transformers.distributed import DistributedConfig

        shards = layout.shards if layout.zero == 3 else 1
        sizes = {"tp_size": layout.tensor, "pp_size": layout.pipeline, "fsdp_size": shards}
        known = {field.name for field in dataclasses.fields(DistributedConfig)}
        if "dp_replicate_size" in known:
            sizes["dp_replicate_size"] = layout.data // shards
        elif layout.data > shards:
            raise Unsupported(f"{_NAME} has no dp_replicate_size: it needs parallel.zero=3 and no replicas. {_UPGRADE}")
        if layout.expert > 1 and ("ep_size" not in known or shards % layout.expert):
            raise Unsupported(f"{_NAME} spreads experts only over ranks that shard the rest. Set parallel.zero=3.")
        if layout.expert > 1:
            # Its experts are not split by tensor, so its expert axis lies across the tensor ranks too.
            sizes["ep_size"] = layout.expert * layout.tensor
        # It accepts several sizes, and then applies only the first.
        if transformers.__version__.startswith("5.17.") and layout.world_size > max(layout.sizes.values()):
            raise Unsupported(f"{_NAME} splits along one axis only, and {layout.name} has several. {_UPGRADE}")
        free = sorted(known - sizes.keys())
        if wrong := [key for key in self._options if key not in free]:
            raise ConfigError([f"backend.options cannot set {', '.join(wrong)}. Choose from: {', '.join(free)}."])
        with refusing(f"{_NAME} refuses the layout {layout.name}"):
            return DistributedConfig(**sizes, **copy.deepcopy(self._options))


class TransformersEngine(BaseEngine):
    """One rank of a model that transformers has split."""

    def forward(self, batch: ModelInputs, *, gather: bool) -> Any:
        output = super().forward(batch, gather=gather)
        self._reshard()
        return output

    def generate(self, batch: ModelInputs, **options: Any) -> Any:
        if isinstance(self.model, FSDPModule):
            # `generate` calls the encoder directly, past the hook that would bring in the embeddings.
            self.model.unshard()
        output = super().generate(batch, **options)
        self._reshard()
        return output

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        if self.mesh.pipeline.size == 1:
            yield from super().weights()
            return
        own, stages = dict(super().weights()), self.mesh.pipeline
        held = stages.gather_objects({name: (weight.shape, weight.dtype) for name, weight in own.items()})
        for name in dict.fromkeys(itertools.chain(*held)):
            source = next(stage for stage, names in enumerate(held) if name in names)
            shape, dtype = held[source][name]
            sent = own[name] if stages.rank == source else torch.empty(shape, dtype=dtype, device=self.mesh.device)
            received = stages.broadcast(sent.contiguous(), source)
            yield name, own.get(name, received)

    def write(self, folder: Path) -> None:
        if self.mesh.world.rank > 0:
            # Every rank must call it, and it makes the folder on all of them.
            self.model.save_pretrained(self.job.scratch / "unwritten")
            return
        with replacing(folder) as partial:
            self.model.save_pretrained(partial)

    def computes(self, module: str) -> bool:
        is_stand_in = type(self.model.get_submodule(module)).__name__ == "PipelineIdentityLayer"
        is_last = self.mesh.pipeline.rank == self.mesh.pipeline.size - 1
        return not is_stand_in and (is_last or module != self.model.base_model_prefix)

    def _reshard(self) -> None:
        """Reshard every FSDP module. FSDP leaves weights gathered after a forward that no backward follows."""
        if self.mesh.data.size == 1:
            return
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def check_dtensors(model: Any, meta_model: Any, mesh: Mesh) -> Check:
    """Check that some parameters are sharded, and that every sharded one is a DTensor.

    A shard that is a plain tensor would be clipped, updated and saved as if it were the whole.
    """
    shapes = {name: parameter.shape for name, parameter in meta_model.named_parameters(remove_duplicate=False)}
    parameters = dict(model.named_parameters())
    sharded = [
        name for name, each in parameters.items() if isinstance(each, DTensor) and each.to_local().shape != each.shape
    ]
    wrong = [name for name, each in parameters.items() if each.shape != shapes.get(name)]
    if mesh.data.size > 1:
        wrong += [name for name, each in parameters.items() if not isinstance(each, DTensor)]
    if wrong:
        return Check("dtensors", False, len(wrong), 0, wrong[0], f"{len(wrong)} parameters are split but not DTensors")
    detail = f"{len(sharded)} of {len(parameters)} parameters are sharded DTensors"
    return Check("dtensors", bool(sharded), None, None, None if sharded else "the whole model", detail)


def _check_pipeline(config: Config, meta_model: Any) -> None:
    layout, base = config.parallel, meta_model.base_model
    if task_does(config, "trains"):
        raise Unsupported(f"The pipeline of {_NAME} has no backward pass; use backend=torch or deepspeed.")
    layers = f"{meta_model.base_model_prefix}.layers"
    is_decoder = is_causal(meta_model) and base is not meta_model
    if not is_decoder or not any(layers in ancestors(block) for block in block_names(meta_model)):
        raise Unsupported(
            f"The pipeline of {_NAME} needs a decoder with its blocks in `{layers}`, which "
            f"{type(meta_model).__name__} is not; use backend=torch."
        )
    if layout.stage_layers or layout.stages > layout.pipeline or (layout.microbatches or 1) > 1:
        raise Unsupported(
            f"The pipeline of {_NAME} runs the whole batch through equal stages, so parallel.stage_layers, "
            "microbatches and schedule need backend=torch."
        )


def _checkpoint(job: Job) -> Path:
    """The folder for `from_pretrained` to load.

    transformers splits a model while it loads it, so seeded weights are written out first, once per machine.
    """
    spec, meta_model = job.model, job.model.meta_model(job.weight_dtype)
    weights = weights_of(spec, meta_model, job.scratch)
    if isinstance(weights, PretrainedWeights) and not weights.missing:
        return spec.folder(weights=True)
    folder = job.scratch / f"seeded-{zlib.crc32(repr(spec).encode()):x}-{job.config.dtype}"
    job.scratch.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "config.json").exists():
            stored = itertools.chain(meta_model.named_parameters(), stored_buffers(meta_model).items())
            tensors = ((name, weights.read(name) if name in weights else own) for name, own in stored)
            write_tensors(folder, "model", tensors)
            write_description(folder, meta_model, job.weight_dtype)
    return folder
