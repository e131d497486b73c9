"""The last phase of a job with `adapter.merge`: peft merges the saved adapter into the model, in one process."""

import itertools

import torch
from transformers import GenerationConfig

from parallelx.checkpoint.replacing import replacing
from parallelx.jobs.components import configure_checking
from parallelx.jobs.handoff import Trial
from parallelx.jobs.job import Job
from parallelx.models.lora import import_peft
from parallelx.models.structure import stored_buffers
from parallelx.models.whole import whole_model
from parallelx.result import Check
from parallelx.tasks.saved import (
    ExpectedModel,
    check_folder,
    checksums_of,
    logits_of,
    settings_of,
    spec_for_users,
)
from parallelx.utils import progress


def merge_adapter(trial: Trial) -> Check:
    """Write the merged model to model/, and check that it computes what the base and its checked adapter do.

    It is in float32, since 16 bits would round most of a small update away.
    """
    job: Job = trial.job.open()
    configure_checking(job.config)
    progress.report("merging the adapter")
    folder = job.folder / "model"
    base = whole_model(spec_for_users(job).base, torch.float32)
    adapted = import_peft().PeftModel.from_pretrained(base, job.saved_folder)
    logits = logits_of(job, adapted.get_base_model())
    with progress.waiting("writing the merged model"), replacing(folder) as draft:
        merged = adapted.merge_and_unload()
        # save_pretrained refuses the odd settings that some published models carry. The export has the real ones.
        merged.generation_config = GenerationConfig()
        merged.save_pretrained(draft)
        job.export.write(draft)
    checksums = checksums_of(itertools.chain(merged.named_parameters(), stored_buffers(merged).items()))
    settings = settings_of(job, merged)
    settings.pop("adapter_config", None)
    del base, adapted, merged
    return check_folder("merged model", job, folder, ExpectedModel(settings, checksums, lambda _: logits))
