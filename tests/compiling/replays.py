"""A stand-in for torch's CUDA graph trees, which keeps their rules on the CPU.

A graph is recorded for each set of sizes and static addresses. Other inputs are copied in at every replay and may not
be written to. When the next step starts, the outputs of the last are overwritten.
"""

import json
from pathlib import Path

import torch
from torch._dynamo.backends import cudagraphs
from torch._inductor import cudagraph_trees
from transformers.generation import GenerationMixin

from parallelx.backends.compiling import cuda_graphs
from parallelx.backends.compiling.compiler import Compiler
from parallelx.jobs.phases import rank

SEEN = {"recordings": 0, "replays": 0, "alive_at_the_end": 0, "overlapped_calls": 0}
_outputs, _step = [], [0]


def _cudagraphify(function, inputs, static, *, mutated_input_idxs, **_):
    assert set(mutated_input_idxs) <= set(static), "torch skips a graph that writes to an input that it copies"
    # The inputs are kept so that no later tensor gets one of their addresses by chance.
    recordings = {}

    def replay(inputs):
        if _step[0] != cudagraph_trees.MarkStepBox.mark_step_counter:
            _step[0] = cudagraph_trees.MarkStepBox.mark_step_counter
            while _outputs:
                _outputs.pop().fill_(255)
        given = {index: each for index, each in enumerate(inputs) if isinstance(each, torch.Tensor)}
        storages = {each.untyped_storage().data_ptr() for each in given.values()}
        addresses = tuple(given[index].data_ptr() for index in static if index in given)
        if not torch._C._current_autograd_node() and addresses not in recordings:
            recordings[addresses] = given
            SEEN["recordings"] += 1
            SEEN["alive_at_the_end"] += 1
        SEEN["replays"] += 1
        outputs = function(inputs)
        for output in outputs:
            if isinstance(output, torch.Tensor) and output.untyped_storage().data_ptr() not in storages:
                _outputs.append(torch.empty(0, dtype=torch.uint8).set_(output.untyped_storage()))
        return outputs

    return replay, replay(inputs)


def as_cudagraphs(model):
    """A patch that turns a compiled job into `compile=cudagraphs`. It leaves what it saw in the job's folder."""
    start, stop, sample, folders = Compiler.__init__, rank.RankWorker.stop, GenerationMixin._sample, []

    def starting(self, model, job, mesh, **options):
        job.config.compile.name = "cudagraphs"
        folders.append(job.folder)
        start(self, model, job, mesh, **options)

    def stopping(*arguments):
        Path(folders[0], f"replays{torch.distributed.get_rank()}.json").write_text(json.dumps(SEEN))
        stop(*arguments)

    def sampling(self, *args, generation_config, **kwargs):
        SEEN["overlapped_calls"] += self._valid_auto_compile_criteria(kwargs, generation_config)
        return sample(self, *args, generation_config=generation_config, **kwargs)

    Compiler.__init__, rank.RankWorker.stop, GenerationMixin._sample = starting, stopping, sampling
    cuda_graphs.can_capture = lambda mesh: True
    cudagraphs.check_multiple_devices_or_any_cpu_nodes = lambda devices, **_: None
    cudagraphs.get_device_index = lambda graph: 0
    cudagraph_trees.cudagraphify = _cudagraphify
    cudagraph_trees.reset_cudagraph_trees = lambda: SEEN.update(alive_at_the_end=0)
