"""Imported once by the fork server, so that no process forked from it has to."""

# ruff: noqa: F401
import contextlib
import importlib
import os

# Tokenizers' threads do not survive a fork, and progress bars would only fill the logs.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import numpy.ctypeslib
import omegaconf._impl
import torch._dynamo
import torch.utils.serialization.config
from transformers import AutoModel, PreTrainedTokenizerFast, masking_utils, modeling_layers

from parallelx.backends import torch as torch_backend
from parallelx.jobs.phases import judge, prepare, rank, reference
from parallelx.tasks import checkpoint, hybrid
from parallelx.utils.lazy import compute_for_autograd_functions

# This looks through the objects that exist, which the server is about to hide from the garbage collector.
compute_for_autograd_functions()

# An optimizer's first step imports it, in the releases of torch that have it.
with contextlib.suppress(ImportError):
    importlib.import_module("torch.profiler._cupti_monitor")
