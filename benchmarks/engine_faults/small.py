"""What the scripts in this folder share. None of them imports parallelx."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM

SIZES = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
WHERE_KNOWN = {
    **{"intermediate_size": 128, "ffn_dim": 128, "d_ff": 128, "word_embed_proj_dim": 64, "num_decoder_layers": 4},
    **{"num_key_value_heads": 2, "head_dim": 16, "d_kv": 16, "rotary_dim": 8, "pad_token_id": 0},
    **{"num_local_experts": 8, "eos_token_id": 1, "bos_token_id": 2},
}
TOKENS = torch.randint(3, 127, (2, 8), generator=torch.Generator().manual_seed(0))


def small_model(model_type: str, vocabulary: int = 127) -> torch.nn.Module:
    """The same on every rank, in evaluation mode, and with no bias at zero."""
    known = AutoConfig.for_model(model_type).to_dict()
    config = AutoConfig.for_model(model_type, **SIZES, **{k: v for k, v in WHERE_KNOWN.items() if k in known})
    config.vocab_size, config.decoder_start_token_id = vocabulary, 0
    kind = {"t5": AutoModelForSeq2SeqLM, "bert": AutoModelForMaskedLM}.get(model_type, AutoModelForCausalLM)
    torch.manual_seed(0)
    model = kind.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def generated_logits(model: torch.nn.Module) -> torch.Tensor:
    """The logits of the second new token, the first that is computed from the cache. One row is padded."""
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    mask = torch.ones_like(TOKENS)
    mask[1, :3] = 0
    return model.generate(TOKENS, attention_mask=mask, do_sample=False, **options).logits[1]


def share_held(split: torch.nn.Module, whole: torch.nn.Module) -> str:
    held = sum((p.to_local() if isinstance(p, DTensor) else p).numel() for p in split.parameters())
    return f"rank 0 holds {held / whole.num_parameters():.0%} of the parameters"


def distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def show(case: str, finding: str) -> None:
    if dist.get_rank() == 0:
        print(f"RESULT {case}: {finding}", flush=True)
