"""argmax is wrong on the GPU only, for a view of 151 elements into a tensor of 2.9 GB. Any copy of the view is fine.

The kernel bug behind this was fixed long ago, so the example brings a faulty GPU kernel of its own. dpaudit gives
the GPU the view's own layout. Without a GPU it still points out how far the view reaches.
"""

import torch

import dpaudit


@torch.library.custom_op("example::argmax", mutates_args=(), device_types="cpu")
def faulty_argmax(values: torch.Tensor) -> torch.Tensor:
    return values.argmax()


@faulty_argmax.register_kernel("cuda")
def counts_bytes_in_32_bits(values):
    return values[: 2**31 // (values.stride(0) * values.element_size())].argmax()


def best_class(scores):
    return faulty_argmax(scores)


# Only one pixel's scores are written, so the CPU never has to provide the rest of the memory.
pixel = torch.empty(151, 2000, 2400)[:, 0, 0].copy_(torch.arange(151))
broken = dpaudit.compare_devices(best_class, pixel)
fixed = dpaudit.compare_devices(best_class, pixel.contiguous())
print(broken, fixed, sep="\n\n")
