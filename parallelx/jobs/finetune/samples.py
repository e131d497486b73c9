"""What the model writes for a few evaluation prompts, so that the user can see it learn."""

from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from parallelx.backends.base import ResumableEngine
from parallelx.data.batch import IGNORED_LABEL, ModelInputs
from parallelx.data.tokenizer import configured_tokenizer, pad_token_id
from parallelx.jobs.job import Job
from parallelx.models.generation_settings import one_token_at_a_time
from parallelx.models.structure import most_positions
from parallelx.utils import progress


class Sampler:
    """Continues the first evaluation rows greedily. All ranks call `write` together."""

    def __init__(self, job: Job, engine: ResumableEngine) -> None:
        self._job, self._engine, self._task = job, engine, job.config.task
        self._prompts: list[torch.Tensor] = []
        writes_text = job.model.model_class.can_generate() and job.model.model_class.main_input_name == "input_ids"
        is_wanted = writes_text and job.config.data.has_evaluation and self._task.samples
        self._tokenizer: Any = configured_tokenizer(job.model, job.config.data) if is_wanted else None

    def take_prompts(self, batch: ModelInputs) -> None:
        """Note the prompts of an evaluation batch, until there are enough."""
        if self._tokenizer is None:
            return
        for row in range(len(batch["input_ids"])):
            if len(self._prompts) == self._task.samples:
                return
            prompt = self._prompt_of(batch, row)
            if not any(map(prompt.equal, self._prompts)):
                self._prompts.append(prompt)

    def write(self) -> dict[str, str]:
        """From each prompt to its continuation."""
        if not self._prompts:
            return {}
        progress.report("writing samples")
        config = self._job.model.config
        settings: Any = self._job.export.generation_config
        side, pad = "right" if config.is_encoder_decoder else "left", pad_token_id(config)
        masks = [torch.ones_like(each) for each in self._prompts]
        ids = pad_sequence(self._prompts, True, pad, side)
        options = one_token_at_a_time(settings) | {"do_sample": False, "max_new_tokens": self._task.max_new_tokens}
        options |= {"eos_token_id": settings.eos_token_id, "pad_token_id": pad}
        output = self._engine.generate(
            {"input_ids": ids, "attention_mask": pad_sequence(masks, True, 0, side)}, **options
        )
        written = output if config.is_encoder_decoder else output[:, ids.shape[1] :]
        prompts = self._tokenizer.batch_decode([each.tolist() for each in self._prompts], skip_special_tokens=True)
        return dict(zip(prompts, self._tokenizer.batch_decode(written.cpu(), skip_special_tokens=True), strict=True))

    def _prompt_of(self, batch: ModelInputs, row: int) -> torch.Tensor:
        """All that precedes the row's first target; or of a text that is all targets, its first half."""
        ids, labels = batch["input_ids"][row], batch["labels"][row]
        if self._job.model.config.is_encoder_decoder:
            return ids[batch["attention_mask"][row].bool()] if "attention_mask" in batch else ids
        is_target = labels != IGNORED_LABEL
        length = int(is_target.int().argmax())
        if length == 1:
            # A packed row has further documents.
            length = 1 + int(is_target[1:].cumprod(0).sum()) // 2
        room = (most_positions(self._engine.model) or len(ids) + self._task.max_new_tokens) - self._task.max_new_tokens
        return ids[:length][-max(1, room) :]
