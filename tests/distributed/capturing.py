"""Captures a sharded step in a CUDA graph, for the ranks that run on NCCL."""

import torch
import torch.distributed as dist


def captured(step):
    """Returns the graph and its results. It first checks that `step(group=...)` does not wait on its second call."""
    graph = torch.cuda.CUDAGraph()
    step(group=dist.group.WORLD)
    torch.cuda.set_sync_debug_mode("error")
    step(group=dist.group.WORLD)
    torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        return graph, step(group=dist.group.WORLD)
