"""CUDA graphs for the simulated accelerator.

As on a GPU, a replay runs no Python code of the captured function. It repeats the recorded
operations, with the same scalar arguments and on the same memory.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves

capturing_graphs = []  # at most one


def list_tensors(result):
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


class Graph:
    def __init__(self):
        self.calls = []
        self.is_pending = True

    def record_call(self, operation, arguments, options, result):
        if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            # An alias keeps the present shape, even if the tensor's own is changed in place.
            outputs = [tensor.detach() for tensor in list_tensors(result)]
            self.calls.append((operation, arguments, options, outputs))

    @torch.inference_mode()
    def replay(self):
        if self.is_pending:  # unlike a GPU's, the capture has run the operations already
            self.is_pending = False
            return
        for operation, arguments, options, outputs in self.calls:
            results = list_tensors(operation(*arguments, **options))
            for output, result in zip(outputs, results, strict=True):
                output.copy_(result)


@contextmanager
def capture_graph(graph, pool, stream, capture_error_mode):
    capturing_graphs.append(graph)
    try:
        yield
    finally:
        capturing_graphs.pop()


def patch_cuda_graphs():
    """Replace torch's graph and stream interface in this process."""
    stream = SimpleNamespace(wait_stream=lambda other: None)
    vars(torch.cuda).update(
        CUDAGraph=Graph,
        graph=capture_graph,
        graph_pool_handle=lambda: None,
        is_current_stream_capturing=lambda: bool(capturing_graphs),
        current_stream=lambda: stream,
        stream=lambda stream: nullcontext(),
    )
    from recframe.training import capture

    capture._get_capture_stream = lambda device: stream
