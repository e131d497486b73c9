"""Faults in the joining of rows, and in the fused LoRA layer. They start at the step that FAULT_STEP names."""

import torch

from parallelx.parallel.matmul import lora
from parallelx.parallel.padding_free import joiner
from parallelx.parallel.padding_free.rows import JoinedRows
from parallelx.parallel.training.model_loss import ModelLoss
from tests.planted.finetune import _started


def _change_inputs(change):
    started, inputs = _started(), JoinedRows.inputs

    def changed(self, padded):
        joined = inputs(self, padded)
        if started():
            change(joined)
        return joined

    JoinedRows.inputs = changed


def rows_see_each_other(model):
    started, spans = _started(), JoinedRows.spans.fget

    def with_two_merged(self):
        first, second, *rest = spans(self)
        return [first + second, *rest] if started() and rest else spans(self)

    JoinedRows.spans = property(with_two_merged)


def positions_stretched(model):
    _change_inputs(lambda joined: joined["position_ids"].mul_(2))


def target_dropped(model):
    def drop(joined):
        joined["labels"][0, (joined["labels"][0] != -100).nonzero()[-1]] = -100

    _change_inputs(drop)


def row_taken_twice(model):
    started, order = _started(), joiner.balanced_order

    def repeating(*arguments):
        rows = order(*arguments)
        return [rows[-1], *rows[1:]] if started() else rows

    joiner.balanced_order = repeating


def ranks_weighted_by_rows(model):
    started, weight = _started(), ModelLoss.weight
    ModelLoss.weight = lambda *arguments: 1 / torch.distributed.get_world_size() if started() else weight(*arguments)


def adapter_unscaled(model):
    started, reduce = _started(), lora._reduce
    lora._reduce = lambda rows, factor, scale: reduce(rows, factor, 1.0 if started() else scale)
