"""A model and the rollouts that transformers' `generate` has sampled from it, with its cache."""

import json

import torch
from transformers import AutoModelForSeq2SeqLM

from tests.planted.pairs import Pair
from tests.planted.pairs.models import adapted, model, saved


def sampled(made, rows=12, tokens=24, *, ran=lambda prompt: prompt, processed=True, start=(1,), **sampling):
    """`ran` gives the prompt that the engine runs. Unless `processed`, it logs from before the sampler's changes."""
    generator, found = torch.Generator().manual_seed(0), []
    sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": tokens, "eos_token_id": None} | sampling
    torch.manual_seed(0)
    for row in range(rows):
        prompt = [*start, *torch.randint(3, 256, (3 + row % 5,), generator=generator).tolist()]
        outputs = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
        output = made.generate(torch.tensor([ran(prompt)]), **outputs, **sampling)
        scores = torch.cat(output.scores if processed else output.logits).log_softmax(-1)
        completion = output.sequences[0, -len(scores) :]
        logprobs = scores.gather(1, completion[:, None])[:, 0].tolist()
        found.append({"prompt_ids": prompt, "completion_ids": completion.tolist(), "logprobs": logprobs})
    return found


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def rolled_out(change=None, *, dtype=torch.bfloat16, base=model, flags=(), **sampling):
    def make(folder):
        made = type(base()).from_pretrained(saved(folder / "model", base()), dtype=dtype)
        rows = sampled(made, **sampling)
        if change:
            change(rows)
        write(folder / "rollouts.jsonl", rows)
        return ["model", "rollouts.jsonl", *flags]

    return make


def _with_adapter(*, is_on, **sampling):
    def make(folder):
        wrapped = adapted(folder)
        write(folder / "rollouts.jsonl", sampled((wrapped if is_on else wrapped.unload()).bfloat16(), **sampling))
        return ["adapter", "rollouts.jsonl"]

    return make


def _each(change):
    return lambda rows: [row.update(logprobs=change(row["logprobs"])) for row in rows]


def _one_token(rows):
    rows[4]["logprobs"][6] -= 1.0


def _older_weights(folder):
    older = model()
    saved(folder / "model", older)
    for parameter in older.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    write(folder / "rollouts.jsonl", sampled(older))
    return ["model", "rollouts.jsonl"]


def _t5():
    return model("t5", AutoModelForSeq2SeqLM, d_kv=16, d_ff=128, num_decoder_layers=2, decoder_start_token_id=0)


def _experts():
    return model("mixtral", num_local_experts=4, num_experts_per_tok=2)


def _named(make, cause, where=r"token \d+ of the completion in line \d"):
    return Pair(make, "log-probabilities", where, cause)


DIFFERENT = {
    "a temperature": _named(rolled_out(temperature=0.7), r"values were taken at a temperature of 0\.7\. "),
    "a slight temperature": _named(rolled_out(temperature=1.03), r"temperature of 1\.03\. "),
    "top-k": _named(rolled_out(top_k=50), r"values were renormalised over the top-k tokens, with k = 50\. "),
    "top-p": _named(rolled_out(top_p=0.9), r"values were renormalised over the top-p tokens, with p = 0\.9\. "),
    "min-p": _named(rolled_out(min_p=0.1), r"values were renormalised over the min-p tokens, with p = 0\.1\. "),
    "a temperature, top-k and top-p": _named(
        rolled_out(temperature=0.7, top_k=20, top_p=0.8), r"of 0\.7, .* k = 20, .* p = 0\.8\. "
    ),
    "shifted": _named(rolled_out(_each(lambda values: [*values[1:], 0.0])), "shifted by one: .* token after"),
    "an ignored adapter": _named(_with_adapter(is_on=False), r"ignored the adapter\. "),
    "an ignored adapter and a temperature": _named(_with_adapter(is_on=False, temperature=0.8), r"adapter, .* 0\.8\. "),
    "a start token dropped": _named(rolled_out(ran=lambda prompt: prompt[1:]), "without the start token"),
    "a start token added": _named(rolled_out(start=(), ran=lambda prompt: [1, *prompt]), "start token .* has added"),
    "bfloat16 that is said to be float32": _named(rolled_out(flags=["--dtype=float32"]), "No usual cause"),
    "one token": _named(rolled_out(_one_token), "No usual cause", "token 7 of the completion in line 5$"),
    "older weights": _named(_older_weights, "No usual cause"),
}
EQUAL = {
    "float32": Pair(rolled_out(dtype=torch.float32)),
    "bfloat16": Pair(rolled_out()),
    "float16": Pair(rolled_out(dtype=torch.float16)),
    "greedy": Pair(rolled_out(do_sample=False, top_k=None)),
    "two decimals": Pair(rolled_out(_each(lambda values: [round(each, 2) for each in values]), dtype=torch.float32)),
    "logged before the sampler": Pair(rolled_out(processed=False, temperature=0.7, top_p=0.9)),
    "a stated temperature": Pair(rolled_out(temperature=0.7, flags=["--temperature=0.7"])),
    "an adapter": Pair(_with_adapter(is_on=True)),
    "experts": Pair(rolled_out(base=_experts)),
    "an encoder-decoder": Pair(rolled_out(base=_t5)),
    "one short row": Pair(rolled_out(rows=1, tokens=3)),
}
