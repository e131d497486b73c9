"""`Trainer` with a loss `function`, with an `override` of `compute_loss`, or with the masked loss of `bert`."""

import torch
import torch.nn.functional as F
from common import VOCABULARY, collate, options, rows, small_model
from transformers import BertForMaskedLM, Trainer, TrainingArguments

MASK = 1


def summed_loss(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].flatten(0, 1)
    return F.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum") / num_items_in_batch


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = F.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return (loss, outputs) if return_outputs else loss


def masked(examples):
    tokens = collate(examples)["input_ids"]
    is_masked = torch.rand(tokens.shape).argsort(1) < 4
    return {"input_ids": tokens.masked_fill(is_masked, MASK), "labels": tokens.masked_fill(~is_masked, -100)}


settings, model = options(), small_model()
arguments = TrainingArguments(
    "checkpoints",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=3,
    max_steps=6,
    learning_rate=1e-3,
    logging_steps=1,
    bf16=settings.dtype == torch.bfloat16,
    use_cpu=True,
    report_to="none",
)
full_rows = [{"input_ids": each} for each in torch.randint(2, VOCABULARY, (72, 16)).tolist()]
if settings.variant == "function":
    trainer = Trainer(model, arguments, collate, rows(), compute_loss_func=summed_loss)
else:
    if settings.variant == "bert":
        trainer = Trainer(BertForMaskedLM(small_model("bert").config), arguments, masked, full_rows)
    else:
        trainer = OwnLoss(model, arguments, collate, full_rows)
    # Both losses are means over a micro-batch, and ignore `num_items_in_batch`.
    trainer.model_accepts_loss_kwargs = False
trainer.train()
