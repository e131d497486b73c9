"""The faults that scripts are known to have: their names, their fixes, and which of them may be meant."""

import re

_BY_TARGETS = "by its fraction of the step's target tokens on all ranks, and by the number of ranks"
_LOSS_FUNCTION = (
    "give Trainer a compute_loss_func(outputs, labels, num_items_in_batch) that sums the tokens' losses and divides "
    "by num_items_in_batch, in place of any compute_loss of your own."
)
# Each fault's usual fix. One that is listed earlier is reported first, since it may be the cause of later ones.
FIXES = {
    "no process group": "call torch.distributed.init_process_group(), and wrap the model in DistributedDataParallel.",
    "uninitialised memory": "load or initialise every parameter after to_empty() or torch.empty().",
    "different first weights": "seed every rank alike before the model is built, or broadcast rank 0's weights.",
    "different optimizer states": "load the optimizer's state on every rank.",
    "stale parameters": "list the parameters, and make the optimizer, once the model is complete and sharded.",
    "untied weights": "tie them again (model.tie_weights()) after to_empty() or loading, and before sharding, and "
    "shard the two layers as one unit. If they are meant to be separate, set tie_word_embeddings=False.",
    "lost buffers": "compute them again after to_empty(); no checkpoint has them.",
    "tensor ranks with different rows": "give the sampler the rank and the size of the data axis, not of the world.",
    "changed forward": "correct the patch, or remove it.",
    "wrong backward": "correct it until torch.autograd.gradcheck passes in float64, or let autograd derive it.",
    "gradients not synchronised": "call the wrapper and not its .module, end no_sync() before the last micro-batch's "
    "forward, and add no parameter after wrapping. If the ranks average their weights later, pass --accept local-sgd.",
    "same rows on every rank": "use a DistributedSampler, with the same seed on every rank.",
    "repeated rows": "have each loader worker of an IterableDataset take its own part (get_worker_info()), or set "
    "num_workers=0.",
    "labels shifted twice": "give the model labels that line up with its input_ids, since it shifts them itself.",
    "labels not shifted": "compare each position's logits with the next token: logits[:, :-1] with labels[:, 1:]. An "
    "encoder-decoder makes its decoder_input_ids from the labels by itself.",
    "padding learned": "set the padding's labels to -100, or give the loss the pad token as its ignore_index.",
    "stop token never learned": "mask the labels by the attention mask and not by the pad token's id, or use a pad "
    "token that is not the stop token.",
    "two start tokens": "pass add_special_tokens=False for text that has its start token, as a chat template's does.",
    "packed documents leak": "pass position_ids with no attention_mask and use_cache=False (transformers 4.54 or "
    "later, or flash attention), or pass a mask that keeps the documents apart.",
    "clipping by one rank's norm": "clip once, after the gradients are synchronised, with the engine's own function "
    "(under FSDP 1, model.clip_grad_norm_).",
    "clipping scaled gradients": "remove the loss scale first (scaler.unscale_), or train in bfloat16.",
    "clipping during accumulation": "clip only before the optimizer's step.",
    "micro-batches lost": "call backward for every micro-batch, and zero_grad only after the optimizer's step. Put "
    "a forward that is not meant to train under torch.no_grad().",
    "gradients missing": "under activation checkpointing, pass use_reentrant=False. Under FSDP2, let every block "
    "synchronise in a step's last backward.",
    "gradients not cleared": "call optimizer.zero_grad() after each step.",
    "scaled by the number of ranks": "DDP, FSDP and DeepSpeed average over the ranks, so neither sum nor divide again. "
    "Multiply by their number only a loss that is divided by the count of target tokens on all ranks.",
    "scaled by the accumulation steps": f"multiply each micro-batch's mean loss {_BY_TARGETS}. If all have equally "
    "many target tokens, just divide it by the accumulation steps, once.",
    "scaled loss": "make the micro-batches' weights add up to one.",
    "router loss scaled": "add the router's loss once, divided by the number of micro-batches on all ranks.",
    "wrong weights on micro-batches": "weight each by its fraction of the target tokens (for a causal model, "
    "labels[..., 1:] != -100).",
    "mean of means": f"multiply each micro-batch's mean loss {_BY_TARGETS}.",
    "parameter without optimizer": "make the optimizer from all of the model's parameters, after the last has been "
    "added; or freeze this one with requires_grad_(False).",
    "different optimizer settings": "make the same optimizer, and step the scheduler, on every rank.",
    "optimizer state lost": "make the optimizer, and load its state, once before the loop. To change its rate, set "
    "param_groups[i]['lr'].",
    "update lost to rounding": "keep the weights that train in float32, and compute under autocast.",
    "update overflows": "keep the weights that train in float32, and compute under autocast with a GradScaler.",
}
_WHERE_IT_DIVIDES = {
    "mean of means": f"multiply each micro-batch's mean loss {_BY_TARGETS} and the accumulation steps, since {{0}} "
    "divides by those.",
    "scaled by the accumulation steps": "{0} divides the loss by the accumulation steps that it was given, so give it "
    "the right number, and neither divide nor multiply again.",
}
# The fixes that are other under a framework.
_FIXES_UNDER = {
    "Trainer": {
        "no process group": 'on CPUs, set ddp_backend="gloo" and use_cpu=True in TrainingArguments.',
        "mean of means": "set average_tokens_across_devices=True; and unless the model takes num_items_in_batch, "
        f"{_LOSS_FUNCTION}",
        "scaled by the accumulation steps": _LOSS_FUNCTION,
        "scaled by the number of ranks": _LOSS_FUNCTION,
        "scaled loss": _LOSS_FUNCTION,
        "update lost to rounding": "load the model in float32, and set bf16=True in TrainingArguments.",
        "same rows on every rank": "let Trainer make the data loader, and give every rank the same data set.",
    },
    "Trainer before 4.46": {"mean of means": "upgrade transformers; since 4.46, its Trainer counts the target tokens."},
    "accelerate": {
        **_WHERE_IT_DIVIDES,
        "same rows on every rank": "pass the loader through accelerator.prepare, and shuffle alike on every rank.",
        "clipping during accumulation": "clip only under `if accelerator.sync_gradients`.",
        "no process group": "launch with `accelerate launch --multi_gpu`; on CPUs, make Accelerator(cpu=True).",
    },
    "Lightning": {**_WHERE_IT_DIVIDES, "update lost to rounding": 'set precision="bf16-mixed".'},
    "DeepSpeed": _WHERE_IT_DIVIDES,
}
# What gives `partial` unless it is accepted.
OWN_LOSS, LOCAL_SGD, LOSSY_HOOK, UNTRIED_BACKWARD = "own loss", "local SGD", "lossy hook", "untried backward"
# What a script may mean. All else can still be checked, once it is taken as it is.
ACCEPTABLE = (
    *(OWN_LOSS, LOCAL_SGD, LOSSY_HOOK, UNTRIED_BACKWARD),
    *("untied weights", "lost buffers", "changed forward", "wrong backward", "same rows on every rank"),
    *("repeated rows", "labels shifted twice", "labels not shifted"),
    *("padding learned", "stop token never learned", "two start tokens"),
    *("packed documents leak", "scaled by the number of ranks", "scaled by the accumulation steps", "scaled loss"),
    *("router loss scaled", "wrong weights on micro-batches", "mean of means", "parameter without optimizer"),
    *("optimizer state lost", "update lost to rounding"),
)


def option_for(name: str) -> str:
    """A finding's name as `--accept` takes it."""
    return re.sub(r"[\s_]+", "-", name.strip().lower())


def fix_for(fault: str, framework: str | None) -> str:
    fix = _FIXES_UNDER.get(framework or "", {}).get(fault, FIXES[fault]).format(framework)
    return f"{fix} If it is intended, pass --accept {option_for(fault)}." if fault in ACCEPTABLE else fix
