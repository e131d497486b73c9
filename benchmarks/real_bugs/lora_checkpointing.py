"""Trainer checkpoints the activations of a classifier with LoRA. Its head trains too, so there is a backward."""

from common import arguments, classified, classifier
from peft import LoraConfig, get_peft_model
from transformers import Trainer

model = get_peft_model(classifier(), LoraConfig(task_type="SEQ_CLS"))
Trainer(model, arguments(rows=4, gradient_checkpointing=True), train_dataset=classified(16)).train()
