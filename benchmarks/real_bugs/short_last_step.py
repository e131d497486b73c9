"""Trainer accumulates four micro-batches, and the epoch has eleven, so that its third step has only three."""

from common import arguments, classified, classifier
from transformers import Trainer

Trainer(classifier(), arguments(accumulation=4), train_dataset=classified(22)).train()
