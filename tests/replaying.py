"""A CPU that records and replays work as a CUDA graph does, so that tests need no GPU for that."""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sparkdl.engine.accelerator import Accelerator


class ReplayingCpu(Accelerator):
    """A replay runs the same kernels on the same memory, with the same constants, and no Python."""

    has_graphs = True

    def __init__(self):
        super().__init__(torch.device("cpu"), "fp32")
        #: How often each graph has been replayed.
        self.replays = []

    def record(self, work):
        with self.forked_generators(), _Recorder() as recorder:
            result = work()
        for tensor, before in reversed(recorder.overwritten):
            tensor.data.copy_(before)
        self.replays.append(0)
        return partial(self._replay, len(self.replays) - 1, recorder.calls), result

    @torch.no_grad()
    def _replay(self, number, calls):
        self.replays[number] += 1
        for operation, args, kwargs, outputs in calls:
            results = operation(*args, **kwargs)
            for output, result in zip(_tensors(outputs), _tensors(results), strict=False):
                if output.data_ptr() != result.data_ptr():
                    output.data.copy_(result)


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        #: A capture computes nothing, so what the work has changed in place is put back.
        self.overwritten = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("the host cannot read a value during a capture")
        for place, argument in enumerate(operation._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                given = args[place] if place < len(args) else kwargs[argument.name]
                self.overwritten += [(each, each.clone()) for each in _tensors(given)]
        outputs = operation(*args, **kwargs)
        self.calls.append((operation, args, kwargs, outputs))
        return outputs


def _tensors(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]
