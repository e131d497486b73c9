"""SFTTrainer on a mixture of experts whose own loss includes its router's."""

from common import TEXT, arguments, sentence, tokenizer
from datasets import Dataset
from transformers import MixtralConfig, MixtralForCausalLM
from trl import SFTConfig, SFTTrainer

router = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.02}
model = MixtralForCausalLM(MixtralConfig(**TEXT, **router, num_key_value_heads=2, use_cache=False))
pairs = Dataset.from_list([{"prompt": sentence(4), "completion": " " + sentence(8)} for _ in range(16)])
SFTTrainer(model, arguments(SFTConfig, rows=4), train_dataset=pairs, processing_class=tokenizer()).train()
