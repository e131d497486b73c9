"""SFTTrainer on conversations. As with Llama 3, both the chat template and the tokenizer can add the start token."""

from common import arguments, llama, sentence, tokenizer
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

chat = tokenizer()
chat.chat_template = "<s>{% for turn in messages %} {{ turn.role }} {{ turn.content }} </s>{% endfor %}"
turns = [[{"role": role, "content": sentence(3 + n % 5)} for role in ("user", "assistant")] for n in range(16)]
conversations = Dataset.from_dict({"messages": turns})
trainer = SFTTrainer(llama(), arguments(SFTConfig, rows=4), train_dataset=conversations, processing_class=chat)
# Keeps out the bug of first_label_counted.py, which the transformers of that time has.
trainer.model_accepts_loss_kwargs = False
trainer.train()
