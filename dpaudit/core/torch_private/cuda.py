"""Private names of torch.cuda and torch.accelerator."""

from dpaudit.core.torch_private.lookup import Feature, required

required("torch.cuda.is_available")  # it is public, but every audit has to ask it

# Where FSDP's default mesh and device come from.
ACCELERATOR = Feature("FSDP's default device on virtual GPUs").patch_point("torch._C._get_accelerator")

# Every function that needs a real GPU calls `_lazy_init` first. Two modules have imported it by name.
_UNEMULATED_CALLS = Feature("calls of torch.cuda that virtual GPUs do not emulate")
LAZY_INIT = [
    _UNEMULATED_CALLS.patch_point(f"{module}._lazy_init")
    for module in ("torch.cuda", "torch.cuda.memory", "torch.cuda.random")
]
