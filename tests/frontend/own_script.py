"""A user's script on two ranks, which compares `parallelize` with the plain model."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from transformers import BartConfig, BartForCausalLM, BertConfig, BertForPreTraining, Qwen3Config, Qwen3ForCausalLM

import parallelx
from parallelx.errors import UserError

dist.init_process_group("gloo")
rank = dist.get_rank()
tokens = torch.randint(3, 50, (3, 9), generator=torch.Generator().manual_seed(0))
labels = tokens.clone()
labels[0, 2:] = -100
batch = {"input_ids": tokens, "labels": labels}
sizes = {"vocab_size": 51, "num_hidden_layers": 2, "hidden_size": 32}
qwen = Qwen3Config(**sizes, intermediate_size=48, num_attention_heads=4, num_key_value_heads=1, head_dim=8)
# Its loss does not shift the labels, so it counts one more in each row.
bart = BartConfig(vocab_size=51, d_model=32, decoder_layers=2, decoder_attention_heads=4, decoder_ffn_dim=48)

for model_class, config in ((Qwen3ForCausalLM, qwen), (BartForCausalLM, bart)):
    for layout in ("tp2", "pp2", "dp2", "fsdp2"):
        torch.manual_seed(0)
        plain = model_class(copy.deepcopy(config)).eval()
        expected = plain(**batch)
        expected.loss.backward()
        gradients = {name: weight.grad for name, weight in plain.named_parameters() if weight.grad is not None}

        # Ranks that were seeded differently still get rank 0's model.
        torch.manual_seed(rank)
        model = parallelx.parallelize(model_class(copy.deepcopy(config)).eval(), layout, batch, device="cpu")
        assert (model(**batch) is None) == (layout == "pp2" and rank == 0)
        gathered = model(**batch, gather=True)
        assert_close((gathered.logits, gathered.loss), (expected.logits, expected.loss))
        if layout == "tp2":
            gathered.loss.backward()
            assert_close(dict(model.whole_gradients()), gradients)
        assert_close(model.step(batch, accumulate=2), expected.loss)
        assert_close(dict(model.whole_gradients()), gradients)
        assert_close(model.clip_grad_norm_(0.1).float(), torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1))
        assert_close(dict(model.whole_gradients()), gradients)

        for options in ({"do_sample": True}, {"num_beams": 2}):
            torch.manual_seed(0)
            text = plain.generate(tokens, max_new_tokens=4, **options)
            torch.manual_seed(rank)
            assert torch.equal(model.generate(tokens, max_new_tokens=4, **options), text)
        print(f"equal under {layout}", flush=True)


def refuses(cause, call, *args, **kwargs):
    with pytest.raises(UserError, match=cause):
        call(*args, **kwargs)


torch.manual_seed(0)
original = BartForCausalLM(copy.deepcopy(bart))
model = parallelx.parallelize(original, "pp2", batch, device="cpu")
model.step(batch)
# Dropout has not touched the generator that a data loader would shuffle with.
assert len(set(model.mesh.world.gather_objects(torch.rand(()).item()))) == 1
refuses("different batches", model.step, {name: value.roll(rank, 0) for name, value in batch.items()})
refuses("output_hidden_states", model, **batch, output_hidden_states=True)
refuses("Add it to example_inputs", model, **batch, encoder_hidden_states=torch.ones(3, 2, 32))
refuses("neither one row", model, **batch, position_ids=torch.ones(2, 9))
refuses("one rank's share", original.save_pretrained, "share")

model = parallelx.parallelize(Qwen3ForCausalLM(qwen), "dp2", batch, device="cpu")
assert len(model(position_ids=torch.arange(9)[None], input_ids=tokens, gather=True).logits) == 3

two_losses = batch | {"next_sentence_label": torch.tensor([0, 1, 1])}
bert = BertForPreTraining(BertConfig(**sizes, num_attention_heads=4, intermediate_size=48))
refuses("not one mean", parallelx.parallelize(bert, "dp2", two_losses, device="cpu").step, two_losses)
dist.barrier()
