"""topk then scatter gives wrong values, on the GPU only.

The kernel bug behind this was fixed long ago, so the example brings a faulty GPU kernel of its own. It takes a GPU
to find: without one, the reports list the comparison as not checked.
"""

import torch

import dpaudit


@torch.library.custom_op("example::scatter", mutates_args=(), device_types="cpu")
def faulty_scatter(target: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    return target.scatter(dim, index, source)


@faulty_scatter.register_kernel("cuda")
def forgets_the_last_column(target, dim, index, source):
    return target.scatter(dim, index[:, :-1], source)


def keep_top(scores, scatter):
    values, indices = scores.softmax(1).topk(4)
    kept = scatter(torch.zeros_like(scores), 1, indices, values)
    return kept / kept.sum(1, keepdim=True)


scores = torch.randn(16, 100, generator=torch.Generator().manual_seed(0))
broken = dpaudit.compare_devices(keep_top, (scores, faulty_scatter))
fixed = dpaudit.compare_devices(keep_top, (scores, torch.scatter))
print(broken, fixed, sep="\n\n")
