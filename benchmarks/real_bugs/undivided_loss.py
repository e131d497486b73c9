"""Trainer accumulates four micro-batches of a classifier, whose forward takes no `num_items_in_batch`."""

from common import arguments, classified, classifier
from transformers import Trainer

Trainer(classifier(), arguments(accumulation=4), train_dataset=classified(32)).train()
