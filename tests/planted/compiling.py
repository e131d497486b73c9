"""Patches for GPT-2 that go wrong only under `compile`."""

import itertools
import os
import time

import torch
from torch._dynamo.backends.debugging import aot_eager

from parallelx.backends.compiling import dynamo


def dynamo_disabled(model):
    os.environ["TORCHDYNAMO_DISABLE"] = "1"


def one_block_disabled(model):
    block = model.transformer.h[2]
    disabled = torch.compiler.disable(block.forward)
    block.forward = lambda *args, **kwargs: disabled(*args, **kwargs)


def recompile_limit_hit(model):
    torch._dynamo.config.recompile_limit = 1
    mlp = model.transformer.h[0].mlp
    mlp.calls = 0

    def count(module, _):
        module.calls += 1

    mlp.register_forward_pre_hook(count)


def error_suppressed(model):
    """Only the code after a graph break fails to compile, so every block still runs some graph."""
    torch._dynamo.config.suppress_errors = True
    numbers = itertools.count()

    def compile_only_the_first(graph, inputs, **_):
        if next(numbers):
            raise RuntimeError("no kernel for this")
        return graph

    dynamo.compile_graph = compile_only_the_first
    graph_break(model)


def graph_break(model):
    forward = type(model.transformer.h[0].mlp).forward

    def breaking(self, hidden):
        torch._dynamo.graph_break()
        return forward(self, hidden)

    type(model.transformer.h[0].mlp).forward = breaking


def miscompiled(model):
    model.transformer.h[2].mlp.register_forward_hook(lambda _, __, output: output * (1 + torch.compiler.is_compiling()))


def other_code_when_timed(model):
    mlp, calls = model.transformer.h[0].mlp, itertools.count()
    model.register_forward_pre_hook(lambda *_: setattr(mlp.dropout, "training", next(calls) > 0))


def slow_compiler(model):
    def dawdle(graph, inputs, **_):
        time.sleep(10)
        return aot_eager(graph, inputs)

    dynamo.compile_graph = dawdle
