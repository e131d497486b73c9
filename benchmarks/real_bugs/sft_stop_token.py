"""SFTTrainer on texts that end with the stop token, with a tokenizer that also pads with it."""

from common import arguments, llama, sentence, tokenizer
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

texts = Dataset.from_dict({"text": [sentence(6 + number % 7) + " </s>" for number in range(16)]})
model, settings = llama(pad_token_id=None), arguments(SFTConfig, rows=4)
trainer = SFTTrainer(model, settings, train_dataset=texts, processing_class=tokenizer(pad_token="</s>"))
# Keeps out the bug of first_label_counted.py, which the transformers of that time has.
trainer.model_accepts_loss_kwargs = False
trainer.train()
