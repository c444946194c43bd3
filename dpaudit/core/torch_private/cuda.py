"""Private names of torch.cuda and torch.accelerator."""

import torch

ACCELERATOR = (torch._C, "_get_accelerator")  # where FSDP's default mesh and device come from
START_CUDA = [(module, "_lazy_init") for module in (torch.cuda, torch.cuda.memory, torch.cuda.random)]
