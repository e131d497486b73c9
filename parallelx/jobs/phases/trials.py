"""Which comparisons with the reference a job needs, and which jobs can share one."""

import dataclasses
import hashlib
import itertools
import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from parallelx.config.keys import stamps
from parallelx.config.schema import DataConfig, LossConfig
from parallelx.config.traits import FINETUNE_KEYS
from parallelx.data.batch import batch_rows
from parallelx.errors import UserError
from parallelx.jobs.components import backend_of, task_of
from parallelx.jobs.handoff import Sealed, Trial
from parallelx.jobs.job import Job
from parallelx.jobs.resolve import spec_of, unplanned_job
from parallelx.utils.memory import free_bytes
from parallelx.verdict.reference.budget import ReferenceBudget, best_of
from parallelx.verdict.reference.reference import wider_than
from parallelx.verdict.reference.size import ReferenceSize

# A wider trial that would keep more than this on disk is left to a tiny model.
_MOST_SPOOLED = 2**33


class ReferenceMemory:
    """Chooses the budgets of a job's reference."""

    def __init__(self, job: Job, meta_model: Any, free: Mapping[str, float] | None = None) -> None:
        self._job = job
        self._size = ReferenceSize(meta_model, job.workload.example, trains=job.trains)
        self.free = free or {device: free_bytes(device) for device in (job.device_type, "cpu")}

    def budgets(self) -> list[ReferenceBudget]:
        """Every way to run the job's reference that fits, on each device in the widest dtype that does."""
        job, task = self._job, task_of(self._job.config)
        streams = (False, True) if task.can_stream() else (False,)
        found = []
        for device in dict.fromkeys([job.device_type, "cpu"]):
            widths = list(dict.fromkeys([wider_than(job.dtype), job.trained_dtype]))
            if job.uses_tf32 and device == "cpu":
                # The CPU has no TF32. Without a wider run, the noise comes from weights nudged by TF32's rounding.
                widths = [job.trained_dtype]
            ways = list(itertools.product(widths, streams, self._row_counts()))
            if task.generates:
                # Every token would read all the weights again.
                ways.sort(key=lambda way: way[1])
            budgets = [self.budget(device, widest, streamed, rows) for widest, streamed, rows in ways]
            fitting = [budget for budget in budgets if budget.fits(self.free)]
            found += [budget for budget in fitting if budget.widest == fitting[0].widest]
        return found

    def budget(
        self, device: str, dtype: torch.dtype, streamed: bool = False, rows: int | None = None
    ) -> ReferenceBudget:
        limit = self._job.config.reference_memory_gb
        return self._size.budget(device, dtype, streamed=streamed, rows=rows, limit=limit * 1e9 if limit else None)

    def _row_counts(self) -> list[int | None]:
        """How many rows the reference could take at once, from the whole batch down to one."""
        task, example = task_of(self._job.config), self._job.workload.example
        rows = batch_rows(example)
        has_other_loss = self._job.config.loss.target is not None
        if (
            task.generates
            or has_other_loss
            or not task.can_stream()
            or any(len(value) != rows for value in example.values())
        ):
            return [None]
        return [None, *(rows >> halvings for halvings in range(1, rows.bit_length()))]

    def refusal(self) -> UserError:
        job = self._job
        least = self.budget("cpu", job.weight_dtype, task_of(job.config).can_stream(), self._row_counts()[-1])
        return UserError(
            f"The reference needs about {least.needed_bytes / 1e9:.2g} GB on one device, and "
            f"{(least.limit_bytes or self.free['cpu']) / 1e9:.2g} GB are free. Check the layout with model.size=tiny "
            "or a smaller batch, and measure this size with verify=false."
        )


def refuse_if_disk_is_short(job: Job, spooled_bytes: float = 0.0) -> None:
    needed, free = task_of(job.config).temporary_bytes(job) + spooled_bytes, shutil.disk_usage(job.scratch).free
    if needed > free:
        raise UserError(
            f"The checks need about {needed / 1e9:.2g} GB in {job.scratch.parent}, which has {free / 1e9:.2g} GB free. "
            "Set TMPDIR to a folder with more room, or set verify=false."
        )


def trials_of(job: Job, meta_model: Any, notes: list[str], ranks_fit: Callable[[str], bool]) -> list[Trial]:
    """The job itself, then the same in wider dtypes for as long as rounding could hide a bug.

    `ranks_fit` says whether the ranks could run the job in a dtype. Where they could not, a tiny model does.
    """
    config, memory = job.config, ReferenceMemory(job, meta_model)
    budgets, is_exact = memory.budgets(), task_of(config).exact
    if not budgets and config.verify:
        raise memory.refusal()
    trials = [_trial(job, budgets if config.verify else [ReferenceBudget("none", config.dtype)], free=memory.free)]
    is_timed = config.measure.baseline and config.measure.repeats > 0 and config.task.traits.is_timed and not is_exact
    trials[0].is_measured = True
    trials[0].has_baseline = is_timed and memory.budget(job.device_type, job.weight_dtype).fits(memory.free)
    if not config.verify:
        return trials
    budget = trials[0].budget
    refuse_if_disk_is_short(job, budget.disk_bytes(memory.free))
    if budget.device != job.device_type:
        notes.append("The unsplit model does not fit on one GPU, so the reference ran on the CPU and was not timed.")
    if is_exact:
        return trials
    if budget.is_streamed:
        reader = ", which parallelx's own reader took from the checkpoint" if job.model.pretrained else ""
        notes.append(f"The whole reference does not fit in {budget.widest}, so it held one block at a time{reader}.")
    if job.uses_tf32 and budget.device == "cpu":
        notes.append("The CPU has no TF32, so its rounding error was estimated by perturbing the reference's weights.")
    elif budget.widest == config.dtype != "float64":
        notes.append(f"The unsplit model does not fit in a wider dtype, so the reference ran in {budget.widest}.")
    wider_dtypes = ["float32"] if job.is_coarse else []
    if job.trains and config.dtype != "float64":
        wider_dtypes.append("float64")
    for dtype in wider_dtypes:
        if dtype == "float64" and not backend_of(config).has_float64:
            return trials + _trials_without_relu_flips(job)
        if ranks_fit(dtype) and (wider := wider_budgets(job, dtype, meta_model, memory.free)):
            trials.append(_trial(in_dtype(job, dtype), wider, free=memory.free))
            if len(trials) == 2 and job.is_coarse:
                refuse_if_disk_is_short(in_dtype(job, dtype), trials[-1].budget.disk_bytes(memory.free))
        else:
            trials.append(_trial(_twin(job, dtype), [ReferenceBudget(job.device_type, "float64")], "tiny model, "))
            trials[-1].replaces_model = True
    return trials


def wider_budgets(job: Job, dtype: str, meta_model: Any, free: Mapping[str, float]) -> list[ReferenceBudget]:
    """The ways to check the job's logic on its own model. There are none unless one suits the job's own device."""
    budgets = ReferenceMemory(in_dtype(job, dtype), meta_model, free).budgets()
    suits = (each.device == job.device_type and each.disk_bytes(free) < _MOST_SPOOLED for each in budgets)
    return budgets if any(suits) else []


def _trials_without_relu_flips(job: Job) -> list[Trial]:
    """For a backend without float64: twins on rows so short that rounding rarely flips a ReLU.

    The second runs only if the first had a flip all the same.
    """
    seeds = [(job.config.seed + number) % 2**32 for number in (1, 2)]
    budgets = [ReferenceBudget(job.device_type, "float64")]
    return [_trial(_twin(job, "float32", seed, seq_len=4), budgets, f"small copy, seed {seed}, ") for seed in seeds]


def _trial(job: Job, budgets: list[ReferenceBudget], label: str = "", free: Mapping[str, float] | None = None) -> Trial:
    label += "tf32" if job.uses_tf32 else job.config.dtype
    is_coarse = job.is_coarse and not task_of(job.config).exact
    best = best_of(budgets, free) if free and len(budgets) > 1 else None
    return Trial(Sealed(job), _work(job), label, best or budgets[0], is_coarse=is_coarse, budgets=budgets)


def in_dtype(job: Job, dtype: str) -> Job:
    """The job in another dtype, for a later trial. It neither saves nor resumes: that would be another loss curve."""
    config = job.config.as_short_job(len(job.workload.batches))
    task = config.task.model_copy(update={"save": False, "resume": None})
    config = config.model_copy(update={"dtype": dtype, "task": task, "tf32": False, "save_tensors": False})
    workload = dataclasses.replace(job.workload, batches=job.workload.batches[job.workload.steps_done :], steps_done=0)
    return dataclasses.replace(job, config=config, workload=workload)


def _twin(job: Job, dtype: str, seed: int | None = None, seq_len: int | None = None) -> Job:
    """The job in `dtype` on the model's tiny twin, with a plan of its own."""
    config = in_dtype(job, dtype).config
    config.seed = config.seed if seed is None else seed
    depth = {"num_hidden_layers": config.parallel.stages} if config.parallel.stages > 4 else {}
    kernels = {key: value for key, value in config.model.config.items() if key == "attn_implementation"}
    changes = {"size": "tiny", "dimensions": job.model.config.to_dict(), "config": depth | kernels}
    if job.model.is_4_bit:
        changes["quantization"] = "nf4"
    config.model = config.model.model_copy(update=changes)
    config.parallel = config.parallel.model_copy(update={"stage_layers": None, "plan": None})
    config.task = config.task.model_copy(update={"seq_len": seq_len, "max_length": None, "max_new_tokens": 8})
    config.task.padding_free = False
    config.adapter = config.adapter.model_copy(update={"path": None})
    if config.data.may_have_chats:
        # A twin has neither a processor nor room for a conversation. Its rows may not suit another loss.
        config.data, config.loss = DataConfig(), LossConfig()
    twin, meta_model = unplanned_job(config, spec_of(config), job.device_type, job.folder, job.scratch)
    twin.is_padding_free = job.is_padding_free
    twin.plan = backend_of(config).plan(config, meta_model, twin.workload.example)
    return twin


def _work(job: Job) -> str:
    """A digest of everything that decides what the plain model computes."""
    config, workload = job.config, job.workload
    ranks_alone = {"accumulate", "activation_checkpointing", "save", "resume", "prompts", "batch_size", "seq_len"}
    ranks_alone.add("padding_free")
    bookkeeping = {"transformers_version", "_name_or_path"}
    is_local = job.model.pretrained and Path(str(config.model.name_or_path)).expanduser().is_dir()
    plain_cache = "static" if config.task.cache == "static" else "dynamic"
    facts: list[Any] = [
        [job.model.model_class.__name__, config.model.config, job.model.quantisation],
        {key: value for key, value in job.model.config.to_dict().items() if key not in bookkeeping},
        [config.model.name_or_path, config.model.revision] if job.model.pretrained else None,
        _named_stamps(job.model.folder(weights=True) if is_local else None),
        config.task.model_dump(exclude=ranks_alone | FINETUNE_KEYS) | {"cache": plain_cache},
        [config.dtype, config.tf32, config.seed, workload.new_tokens, workload.steps_done],
    ]
    if job.trains and config.compile.closeness:
        facts.append("closeness")
    if config.has_adapter:
        facts.append([config.adapter.model_dump(), _named_stamps(job.model.adapter_folder)])
    if config.loss.target:
        facts.append(config.loss.model_dump())
    if workload.total_steps:
        facts.append([config.optimizer.model_dump(), workload.total_steps])
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode())
    for batch in filter(None, [*workload.batches, workload.prompts]):
        for name, value in batch.items():
            digest.update(f"{name}{tuple(value.shape)}".encode() + value.numpy().tobytes())
    return digest.hexdigest()[:16]


def _named_stamps(folder: Path | None) -> list[tuple[str, int, int]]:
    files = stamps(folder.iterdir()) if folder else {}
    return [(Path(path).name, *stamp) for path, stamp in files.items()]
