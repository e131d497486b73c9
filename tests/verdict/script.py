"""A user's training script for one case of the table: `script.py CASE MODEL_FOLDER`, on two ranks."""

import pkgutil
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import parallelx
from tests.verdict.models import batch_of, load
from tests.verdict.table import TABLE

LEARNING_RATE, WEIGHT_DECAY = 1e-3, 0.1


def optimizer_of(case, model):
    return pkgutil.resolve_name(case.optimizer)(model.parameters(), lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY)


def train_parallelized(case_name, model_folder, verifies=False):
    """With `verifies`, each step is verified first. Returns the first result that is not `pass`, or else the last."""
    case, result = TABLE[case_name], None
    autocast = None if case.dtype == "float32" else getattr(torch, case.dtype)
    model = parallelx.parallelize(
        load(model_folder).train(), case.layout, batch_of(model_folder, case.padding_side), device="cpu"
    )
    if case.fault:
        case.fault(model.module)
    optimizer = optimizer_of(case, model)
    for _ in range(case.steps):
        if verifies:
            result = model.verify(batch_of(model_folder, case.padding_side), autocast=autocast)
            if result.verdict != "pass":
                break
        model.step(batch_of(model_folder, case.padding_side), autocast=autocast)
        model.clip_grad_norm_(1.0)
        optimizer.step()
    return result


def train_with_ddp(case_name, model_folder):
    """Nothing of parallelx's runs here."""
    case, rank, ranks = TABLE[case_name], dist.get_rank(), dist.get_world_size()
    model = DistributedDataParallel(load(model_folder).train())
    if case.fault:
        case.fault(model.module)
    optimizer = optimizer_of(case, model)
    for _ in range(case.steps):
        whole = batch_of(model_folder, case.padding_side)
        own = {key: value.chunk(ranks)[rank] for key, value in whole.items()}
        share = (own["labels"] != -100).sum() / (whole["labels"] != -100).sum()
        with torch.autocast("cpu", torch.bfloat16, enabled=case.dtype == "bfloat16"):
            loss = model(**own).loss
        (loss * share * ranks).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train = train_with_ddp if TABLE[sys.argv[1]].layout == "dp2" else train_parallelized
    train(sys.argv[1], Path(sys.argv[2]))
