"""A process group with NCCL's rules, over gloo.

It takes only dense tensors on the device, has no tags, and sums in the tensor's own dtype, rank by rank. A send blocks
until it is received. The result of an asynchronous collective is NaN until it has been waited for.
"""

import functools
import types

import torch
import torch.distributed as dist

from tests.simulated import NAME
from tests.simulated.memory import is_on_device, on_host

BACKEND = "simulated_nccl"
# The sends and receives of the batch that is being issued, if one is.
_BATCHES = []
_LIBRARIES = []


class _Work(dist.Work):
    def __init__(self, finish=lambda: None):
        super().__init__()
        self._finish = functools.cache(finish)

    def wait(self, timeout=None):
        self._finish()
        return True


class SimulatedNccl(dist.ProcessGroup):
    supports_splitting = supports_coalescing = False

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self.options = types.SimpleNamespace(_timeout=timeout)
        self._started = 0

    def _get_sequence_number_for_group(self):
        return self._started

    @property
    def _device_types(self):
        return [torch.device(NAME)]

    @property
    def group_name(self):
        return dist.distributed_c10d._world.pg_names[self]

    def _get_backend(self, device):
        if device.type != NAME:
            raise RuntimeError(f"No backend type associated with device type {device.type}")
        return self

    def getBackendName(self):
        return BACKEND

    def set_timeout(self, timeout):
        self.options._timeout = timeout
        self._gloo.set_timeout(timeout)

    def allreduce(self, tensors, opts):
        (tensor,) = tensors
        return self._deliver(tensor, self._reduced(tensor, opts.reduceOp), opts)

    def broadcast(self, tensors, opts):
        (tensor,) = tensors
        values = self._gathered(tensor)[opts.rootRank]
        return _Work() if self.rank() == opts.rootRank else self._deliver(tensor, values, opts)

    def allgather(self, outputs, inputs, opts):
        works = [self._deliver(*pair, opts) for pair in zip(outputs[0], self._gathered(inputs[0]), strict=True)]
        return _Work(lambda: [work.wait() for work in works])

    def all_gather_single(self, output, input, opts):
        return self._deliver(output, self._gathered(input), opts)

    def reduce_scatter_single(self, output, input, opts):
        return self._deliver(output, self._reduced(input, opts.reduceOp).view(self.size(), -1)[self.rank()], opts)

    def alltoall_base(self, output, input, output_sizes, input_sizes, opts):
        self._started += 1
        received = torch.empty(output.shape, dtype=output.dtype, device="cpu")
        self._gloo.alltoall_base(received, self._dense(input), output_sizes, input_sizes).wait()
        return self._deliver(output, received, opts)

    all_to_all_single = alltoall_base

    # Their names before torch 2.13.
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single

    def barrier(self, opts=None):
        self._gloo.barrier().wait()
        return _Work()

    def send(self, tensors, peer, tag):
        return self._exchange(self._gloo.send, tensors, peer)

    def recv(self, tensors, peer, tag):
        return self._exchange(self._gloo.recv, tensors, peer)

    def _exchange(self, start, tensors, peer):
        work = start([self._dense(tensors[0])], peer, 0)
        if _BATCHES:
            _BATCHES[-1].append(work)
        else:
            work.wait()
        return _Work()

    def _dense(self, tensor):
        if not is_on_device(tensor):
            self._get_backend(tensor.device)
        if not tensor.is_contiguous():
            raise ValueError("Tensors must be contiguous")
        return on_host(tensor)

    def _gathered(self, tensor):
        self._started += 1
        own = self._dense(tensor).view(-1).view(torch.uint8)
        every = own.new_empty(self.size(), len(own))
        self._gloo.allgather([list(every)], [own]).wait()
        return every.view(tensor.dtype) if len(own) else every.to(tensor.dtype)

    def _reduced(self, tensor, op):
        kinds = {dist.ReduceOp.MAX: torch.maximum, dist.ReduceOp.MIN: torch.minimum}
        total = functools.reduce(kinds.get(op.op, torch.add), self._gathered(tensor))
        return total / self.size() if op.op == dist.ReduceOp.AVG else total

    def _deliver(self, tensor, values, opts):
        target = self._dense(tensor).view(-1)
        work = _Work(lambda: target.copy_(values.view(-1)))
        if opts.asyncOp:
            target.view(torch.uint8).fill_(255)
        else:
            work.wait()
        return work


def _group(name):
    return dist.distributed_c10d._resolve_process_group(name) if isinstance(name, str) else name


def _all_gather(tensor, size, group):
    output = tensor.new_empty(size * len(tensor), *tensor.shape[1:])
    options = types.SimpleNamespace(asyncOp=False)
    _group(group).all_gather_single(output, tensor.contiguous(), options)
    return output


def _all_reduce(tensor, op, group):
    output = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(output, getattr(dist.ReduceOp, op.upper()), _group(group))
    return output


def _register_functional_collectives():
    """DTensor uses these for `full_tensor` and for a norm, and torch's own look for a backend in C++."""
    kernels = torch.library.Library("_c10d_functional", "IMPL")
    _LIBRARIES.append(kernels)
    kernels.impl("all_gather_into_tensor", _all_gather, "PrivateUse1")
    kernels.impl("all_reduce", _all_reduce, "PrivateUse1")


def register():
    dist.Backend.register_backend(BACKEND, SimulatedNccl, devices=[NAME])
    _register_functional_collectives()
    issue = dist.batch_isend_irecv

    def blocking_batch(operations):
        """NCCL at its worst: nothing that follows a batch starts until all of the batch is matched."""
        _BATCHES.append([])
        try:
            works = issue(operations)
        finally:
            started = _BATCHES.pop()
        for work in started:
            work.wait()
        return works

    dist.batch_isend_irecv = blocking_batch
