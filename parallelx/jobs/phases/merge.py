"""The last phase of a job with `adapter.merge`: peft merges the saved adapter into the model, in one process."""

import torch
from transformers import GenerationConfig

from parallelx.checkpoint.replacing import replacing
from parallelx.jobs.components import open_for_checking
from parallelx.jobs.handoff import Trial
from parallelx.models.lora import import_peft
from parallelx.models.structure import stored_buffers
from parallelx.models.whole import whole_model
from parallelx.result import Check
from parallelx.tasks import saved
from parallelx.utils import progress


def merge_adapter(trial: Trial) -> Check:
    """Write the merged model to model/, and check that it computes what the base and its checked adapter do.

    It is in float32, since 16 bits would round most of a small update away.
    """
    job = open_for_checking(trial)
    progress.report("merging the adapter")
    folder = job.folder / "model"
    base = whole_model(saved.spec_for_users(job).base, torch.float32)
    adapted = import_peft().PeftModel.from_pretrained(base, job.saved_folder)
    logits = saved.logits_of(job, adapted.get_base_model())
    with progress.waiting("writing the merged model"), replacing(folder) as draft:
        merged = adapted.merge_and_unload()
        # save_pretrained refuses the odd settings that some published models carry. The export has the real ones.
        merged.generation_config = GenerationConfig()
        merged.save_pretrained(draft)
        job.export.write(draft)
    checksums = saved.checksums_of([*merged.named_parameters(), *stored_buffers(merged).items()])
    expected = saved.ExpectedModel(saved.settings_of(job, merged), checksums, lambda _: logits)
    expected.settings.pop("adapter_config", None)
    del base, adapted, merged
    return saved.check_folder("merged model", job, folder, expected)
