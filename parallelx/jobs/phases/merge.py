"""The last phase of a job with `adapter.merge`: peft merges the saved adapter into the model, in one process."""

import torch
from transformers import GenerationConfig

from parallelx.checkpoint.replacing import replacing
from parallelx.data.batch import Batch, place
from parallelx.jobs.components import configure_checking
from parallelx.jobs.handoff import Trial
from parallelx.jobs.job import Job
from parallelx.models.lora import import_peft
from parallelx.models.whole import whole_model
from parallelx.result import Check
from parallelx.utils import progress
from parallelx.verify.outputs import outputs_of
from parallelx.verify.tolerance import verdict_on

# Merging rounds each weight once in float32.
_LIMIT = 1e-3


def merge_adapter(trial: Trial) -> Check:
    """Write the merged model to model/, and check that it computes what the base and its adapter do.

    It is in float32, since 16 bits would round most of a small update away.
    """
    job: Job = trial.job.open()
    configure_checking(job.config)
    progress.report("merging the adapter")
    spec, folder = job.model.base, job.folder / "model"
    row = place(Batch(job.workload.example, spec.config).take(0, 1), torch.device("cpu"), torch.float32)
    model = import_peft().PeftModel.from_pretrained(whole_model(spec, torch.float32), job.saved_folder).eval()
    with torch.no_grad():
        expected = outputs_of(model(**row), 1)["logits"]
    with progress.waiting("writing the merged model"), replacing(folder) as draft:
        model = model.merge_and_unload()
        # save_pretrained refuses the odd settings that some published models carry. The export has the real ones.
        model.generation_config = GenerationConfig()
        model.save_pretrained(draft)
        job.export.write(draft)
    del model
    with torch.no_grad(), progress.loading():
        merged = spec.model_class.from_pretrained(folder, dtype=torch.float32)
        actual = outputs_of(merged(**row), 1)["logits"]
    return verdict_on("merged model", float((actual - expected).norm() / expected.norm()), _LIMIT, folder.name)
