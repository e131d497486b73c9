"""Scripts of the kinds that people run, for `parallelx check`: right ones, and each with one fault put in."""

from dataclasses import replace

from tests.planted.scripts import Script


def _alone(line: str, **fields) -> Script:
    return Script(line, "python", **fields)


CORRECT = {
    # Plain modules
    "nanoGPT": _alone("nanogpt.py"),
    "nanoGPT under DDP": Script("nanogpt.py ddp"),
    "nanoGPT under FSDP2": Script("nanogpt.py fsdp2"),
    "nanoGPT, compiled": _alone("nanogpt.py compile"),
    "nanoGPT from the meta device": _alone("nanogpt.py meta"),
    "a convolutional net": _alone("convnet.py"),
    "an LSTM": _alone("regression.py"),
    "trained through a method": _alone("regression.py method"),
    "trained through .forward": _alone("regression.py forward"),
    "LoRA by swapped modules": _alone("lora_by_hand.py swapped"),
    "LoRA by patched forwards": _alone("lora_by_hand.py patched"),
    "a head outside the backbone": _alone("backbone.py"),
    "a VAE": _alone("stateful.py vae"),
    "an RNN that keeps its state": _alone("stateful.py rnn"),
    "a lazy layer and a custom operator": _alone("stateful.py operator"),
    "a GAN": _alone("stateful.py gan", verdict="partial"),
    "translation, with positions first": _alone("translation.py"),
    # Losses
    "label smoothing": Script("outside_loss.py smoothed"),
    "class weights": Script("outside_loss.py weighted"),
    "a loss in chunks": Script("outside_loss.py chunks"),
    "a z-loss": Script("outside_loss.py z-loss"),
    "a penalty on weights": Script("outside_loss.py penalty"),
    "a teacher's term": Script("outside_loss.py teacher"),
    "a summed loss, divided afterwards": Script("outside_loss.py summed"),
    "Trainer with compute_loss_func": Script("trainer_losses.py function"),
    "Trainer with its own compute_loss": _alone("trainer_losses.py override"),
    "Trainer with a masked BERT": _alone("trainer_losses.py bert"),
    # Hand-written backwards
    "a kernel on a class": _alone("fused_norm.py class"),
    "a kernel on an instance": _alone("fused_norm.py instance"),
    "a kernel in a subclass": _alone("fused_norm.py subclass"),
    "a fused loss": _alone("own_backward.py loss", verdict="partial"),
    "a straight-through estimator": _alone("own_backward.py straight-through"),
    "a gradient reversal": _alone("own_backward.py reversal"),
    # Frameworks
    "SFT with QLoRA": _alone("trl_trainers.py qlora", needs="bitsandbytes"),
    "DPO": _alone("trl_trainers.py dpo", verdict="partial", needs="trl"),
    "DPO with --own-loss": _alone("trl_trainers.py dpo", flags=("--own-loss",), needs="trl"),
    "GRPO": _alone("trl_trainers.py grpo", verdict="partial", needs="trl"),
    "TRL's distillation": _alone("trl_trainers.py distillation", verdict="partial", needs="trl"),
    "sentence-transformers, ranking": _alone("sentences.py ranking", needs="sentence_transformers"),
    "sentence-transformers, cosines": _alone("sentences.py cosine", needs="sentence_transformers"),
    "Lightning": _alone("lightning_fit.py", needs="lightning"),
    "Lightning under DDP": _alone("lightning_fit.py ddp", needs="lightning"),
    # What ranks exchange
    "gradients sent in float16": Script("replicas.py compressed"),
    "a resumed optimizer": Script("replicas.py resumed"),
    "post-local SGD": Script("replicas.py post-local", verdict="partial"),
    "local SGD by hand": Script("replicas.py by-hand", verdict="partial"),
    # Honest look-alikes
    "answers to prompts": _alone("chat.py"),
    "short rows, equal by chance": _alone("chat.py short"),
    "rows cut before their end": _alone("chat.py cut"),
    "left padding": _alone("chat.py left"),
    "the stop token also pads": _alone("chat.py pad-is-stop"),
    "packed documents, kept apart": _alone("chat.py packed"),
    "the prompt is learned": _alone("chat.py prompt"),
    "workers share a stream": _alone("chat.py stream"),
    "bfloat16 weights with a warm-up": _alone("chat.py warm-up"),
    "SimCSE's doubled rows": _alone("backbone.py simcse"),
}


def _faulty(correct: str, fault: str, old: str, new: str) -> Script:
    return replace(CORRECT[correct], edit=(old, new), fault=fault, verdict="fail")


_ACCUMULATION, _RANKS = "scaled by the accumulation steps", "scaled by the number of ranks"
_LABELS = '"attention_mask": mask, "labels": labels'
_NORM_SLOPE = "        inner = inner - normed * (inner * normed).mean(-1, keepdim=True)\n"
_SHARE = "* ranks * count(labels) / total"
_NO_KWARGS = "    trainer.model_accepts_loss_kwargs = False\n"
FAULTY = {
    # Rows
    "the collator shifts the labels too": _faulty(
        "answers to prompts", "labels shifted twice", _LABELS, _LABELS + ".roll(-1, 1)"
    ),
    "nanoGPT's loss shifts the targets too": _faulty(
        "nanoGPT",
        "labels shifted twice",
        "logits.view(-1, VOCABULARY), targets.view(-1)",
        "logits[:, :-1].flatten(0, 1), targets[:, 1:].flatten()",
    ),
    "translation shifts twice": _faulty(
        "translation, with positions first", "labels shifted twice", "[:-1], target[1:]", "[:-2], target[2:]"
    ),
    "translation learns its padding": _faulty(
        "translation, with positions first", "padding learned", "ignore_index=PAD", "ignore_index=-100"
    ),
    "a custom operator's backward": _faulty(
        "a lazy layer and a custom operator", "wrong backward", "2 * context", "context"
    ),
    "a wrong backward under torch.compile": _faulty(
        "a VAE", "wrong backward", "model = VAE()", "model = torch.compile(Squaring(Wrong.apply), backend='aot_eager')"
    ),
    "labels are padded like tokens": _faulty(
        "answers to prompts", "padding learned", "padding_value=-100", "padding_value=PAD"
    ),
    "the stop token is masked with the padding": _faulty(
        "the stop token also pads", "stop token never learned", _LABELS, _LABELS + ".masked_fill(tokens == PAD, -100)"
    ),
    "the template and the tokenizer both start a row": _faulty(
        "answers to prompts", "two start tokens", "[START, *prompt]", "[START, START, *prompt]"
    ),
    "a mask of ones over packed documents": _faulty(
        "packed documents, kept apart",
        "packed documents leak",
        '"position_ids": positions',
        '"position_ids": positions, "attention_mask": torch.ones_like(tokens)',
    ),
    "each worker reads the whole stream": _faulty(
        "workers share a stream", "repeated rows", "examples[worker.id :: worker.num_workers]", "examples"
    ),
    # Parameters and optimizers
    "the head is left out of the optimizer": _faulty(
        "a head outside the backbone", "parameter without optimizer", ", *head.parameters()", ""
    ),
    "the classifier is left out of the optimizer": _faulty(
        "a convolutional net", "parameter without optimizer", "model.parameters()", "model.features.parameters()"
    ),
    "a small learning rate for bfloat16 weights": _faulty(
        "answers to prompts", "update lost to rounding", "parameters(), lr=2e-3", "bfloat16().parameters(), lr=2e-6"
    ),
    "a warm-up to a small learning rate": _faulty(
        "bfloat16 weights with a warm-up", "update lost to rounding", "lr=2e-3", "lr=2e-6"
    ),
    "a new optimizer for each step": _faulty(
        "an LSTM",
        "optimizer state lost",
        "    optimizer.step()",
        "    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)\n    optimizer.step()",
    ),
    "only rank 0 resumes its optimizer": _faulty(
        "a resumed optimizer", "different optimizer states", '== "resumed"', '== "resumed" and rank == 0'
    ),
    "torchrun starts a script for one process": _faulty(
        "nanoGPT under DDP",
        "no process group",
        'if settings.variant == "ddp":\n    dist.init_process_group("gloo")\n'
        "    model = DistributedDataParallel(model)\n",
        "",
    ),
    "embeddings are not initialised after to_empty": _faulty(
        "nanoGPT from the meta device", "uninitialised memory", "nn.Linear | nn.Embedding", "nn.Linear"
    ),
    # Kernels
    "a wrong backward on an instance": _faulty("a kernel on an instance", "wrong backward", _NORM_SLOPE, ""),
    "a wrong backward in a subclass": _faulty(
        "a kernel in a subclass", "wrong backward", "(gradient * normed).flatten", "(gradient * x).flatten"
    ),
    "a wrong backward in a loss": _faulty("a fused loss", "wrong backward", "logits.softmax(1)", "logits.sigmoid()"),
    "Gemma's norm on Llama's class": _faulty(
        "a kernel on a class", "changed forward", "hidden_states, self.weight", "hidden_states, 1 + self.weight"
    ),
    "a kernel with an epsilon of its own": _faulty(
        "a kernel on an instance", "changed forward", "self.variance_epsilon", "1e-4"
    ),
    # Weights of micro-batches and ranks
    "nanoGPT does not divide": _faulty("nanoGPT under DDP", _ACCUMULATION, "(loss / accumulation)", "loss"),
    "a regression does not divide": _faulty("trained through a method", _ACCUMULATION, "(loss / accumulation)", "loss"),
    "the usual loop with label smoothing": _faulty("label smoothing", "mean of means", _SHARE, "/ accumulation"),
    "the usual loop with a z-loss": _faulty("a z-loss", "mean of means", _SHARE, "/ accumulation"),
    "DDP's average is forgotten under a loss in chunks": _faulty("a loss in chunks", _RANKS, "* ranks *", "*"),
    "DDP's average is forgotten under a summed loss": _faulty(
        "a summed loss, divided afterwards", _RANKS, "total / ranks", "total"
    ),
    "Lightning on rows of unequal length": _faulty("Lightning", "mean of means", "shortest=24", "shortest=4"),
    "divided for Lightning too": _faulty(
        "Lightning", _ACCUMULATION, "return loss", "return loss / self.trainer.accumulate_grad_batches"
    ),
    "divided by Lightning's ranks": _faulty(
        "Lightning under DDP", _RANKS, "return loss", "return loss / self.trainer.world_size"
    ),
    "the usual compute_loss override": _faulty("Trainer with its own compute_loss", _ACCUMULATION, _NO_KWARGS, ""),
    "Trainer with a masked BERT, as it comes": _faulty("Trainer with a masked BERT", _ACCUMULATION, _NO_KWARGS, ""),
    "BERT's tokens are masked by chance": _faulty(
        "Trainer with a masked BERT", "mean of means", ".argsort(1) < 4", " < 0.25"
    ),
}
