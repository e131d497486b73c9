"""One contender of speed.py: a plain script that does not import parallelx. Run under torchrun.

Arguments: engine, model folder, inputs file, dtype, threads, repeats, and new tokens (0 to train).
An engine whose name ends in +kernels does import our choice of kernels, and gets it for all its products.
"""

import json
import os
import sys
import time

import torch
import torch.distributed as dist
from our_kernels import use_our_kernels
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM

ENGINE, FOLDER, INPUTS, DTYPE = sys.argv[1:5]
ENGINE, HAS_OUR_KERNELS = ENGINE.removesuffix("+kernels"), ENGINE.endswith("+kernels")
THREADS, REPEATS, NEW_TOKENS = map(int, sys.argv[5:8])
MICROBATCHES = 8
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
# 16-bit training is mixed precision, with float32 weights.
WEIGHTS = getattr(torch, DTYPE) if NEW_TOKENS else torch.float32
MIXED = getattr(torch, DTYPE) != WEIGHTS


def load(**options):
    model = AutoModelForCausalLM.from_pretrained(FOLDER, dtype=WEIGHTS, **options)
    if not options:
        # Out of the mapped file and into the process's own memory, which is faster to read.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(DEVICE, copy=True)
    return model.to(DEVICE).train(not NEW_TOKENS)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=1e-4, fused=True)


def decoding(model, batch):
    cache = {"cache_implementation": "static"} if DEVICE.type == "cuda" and ENGINE != "plain" else {}

    @torch.inference_mode(ENGINE != "transformers")
    def step():
        with torch.no_grad():
            model.generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=False, disable_compile=True, **cache)

    return step


def training(model, batch):
    # Fused AdamW and clipping cannot mix DTensors with plain tensors in one call.
    kinds = {}
    for parameter in model.parameters():
        kinds.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    optimizer = adamw([{"params": group} for group in kinds.values()])

    def step():
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, getattr(torch, DTYPE), enabled=MIXED):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        for group in kinds.values():
            nn.utils.clip_grad_norm_(group, 1.0, foreach=True)
        optimizer.step()

    return step


def deepspeed_config(rows, **more):
    autocast = {"torch_autocast": {"enabled": True, "dtype": DTYPE}} if MIXED else {}
    return (
        {"train_micro_batch_size_per_gpu": rows, "gradient_clipping": 1.0, "steps_per_print": 10**9} | autocast | more
    )


def autotp(batch):
    import deepspeed

    model = load()
    if NEW_TOKENS:
        return decoding(
            deepspeed.init_inference(model, tensor_parallel={"tp_size": RANKS}, dtype=WEIGHTS).module, batch
        )
    config = deepspeed_config(len(batch["input_ids"]), tensor_parallel={"autotp_size": RANKS})
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw, config=config)

    def step():
        engine.backward(engine(**batch, use_cache=False).loss)
        engine.step()

    return step


class LlamaLayer(nn.Module):
    """Padding is on the right, so the causal mask alone is enough."""

    def __init__(self, layer, rotary):
        super().__init__()
        self.layer, self.rotary = layer, rotary

    def forward(self, hidden):
        positions = torch.arange(hidden.shape[1], device=hidden.device)[None]
        return self.layer(hidden, position_embeddings=self.rotary(hidden, positions))


def deepspeed_pipeline(batch):
    import deepspeed

    model = load()
    body = model.model
    layers = [
        body.embed_tokens,
        *(LlamaLayer(layer, body.rotary_emb) for layer in body.layers),
        body.norm,
        model.lm_head,
    ]

    class Balanced(deepspeed.PipelineModule):
        def _count_layer_params(self):
            """Its default balances parameters, and so counts the embedding as work."""
            return [1, *super()._count_layer_params()[1:]]

    deepspeed.init_distributed()
    module = Balanced(
        layers, num_stages=RANKS, loss_fn=lambda logits, labels: model.loss_function(logits, labels, logits.shape[-1])
    )
    config = deepspeed_config(len(batch["input_ids"]) // MICROBATCHES, gradient_accumulation_steps=MICROBATCHES)
    engine, *_ = deepspeed.initialize(model=module, optimizer=adamw(list(module.parameters())), config=config)
    parts = list(zip(batch["input_ids"].chunk(MICROBATCHES), batch["labels"].chunk(MICROBATCHES), strict=True))
    return lambda: engine.train_batch(iter(parts))


def build(batch):
    if ENGINE == "autotp":
        return autotp(batch)
    if ENGINE == "deepspeed-pipeline":
        return deepspeed_pipeline(batch)
    if ENGINE.startswith("transformers"):
        from transformers.distributed import DistributedConfig

        sizes = {"tp_size": RANKS} if ENGINE == "transformers" else {"fsdp_size": RANKS, "ep_size": RANKS}
        model = load(distributed_config=DistributedConfig(**sizes))
    else:
        model = load()
    if ENGINE in ("ddp", "fsdp2", "transformers-experts"):
        batch = {name: value.chunk(RANKS)[RANK] for name, value in batch.items()}
    if ENGINE == "ddp":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
    if ENGINE == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        for block in next(module for module in model.modules() if isinstance(module, nn.ModuleList)):
            fully_shard(block)
        fully_shard(model)
    return decoding(model, batch) if NEW_TOKENS else training(model, batch)


def timed(step):
    dist.barrier()
    start = time.perf_counter()
    step()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    seconds = torch.tensor(time.perf_counter() - start, device=DEVICE)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def main():
    # DeepSpeed's shared-memory collectives need it.
    os.environ["LOCAL_SIZE"] = str(RANKS)
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    stored = load_file(INPUTS).items()
    step = build({name[6:]: value.to(DEVICE) for name, value in stored if name.startswith("input.")})
    torch.set_num_threads(THREADS)
    _kept = use_our_kernels() if HAS_OUR_KERNELS else None
    seconds = [timed(step) for _ in range(1 + REPEATS)][1:]
    if RANK == 0:
        print("seconds", json.dumps(seconds))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
