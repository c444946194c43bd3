"""Virtual GPUs: CUDA devices that torch seems to have, so that multi-GPU code runs unchanged without them.

Terms:

- The *backing device* is where the numbers really are: the CPU, or one real GPU. The *host* is the script's ``cpu``.
- A *tag* on a tensor's storage says which virtual device it is on (``tags.py``).
- The *machine* is a set of virtual GPUs with their state, such as the current device (``machine.py``).
- The *function mode* is the ``TorchFunctionMode`` that sees each torch function. A *handler* runs one such function.
- An *emulated call* is a function that no mode sees, such as ``torch.cuda.set_device``, and that is patched.
- The *recorded table*, ``cuda_table.json``, says what a real GPU did with each torch function (``operators.py``).
- A *stand-in* runs in place of a kernel that exists only on a GPU, and the report lists it (``stand_ins.py``).
- A *refusal* is an error that real CUDA or NCCL would raise, or something that only a real GPU can do.

Take ``torch.ones(2).cuda(1) + torch.ones(2)`` in a script that dpaudit runs:

1. ``script_gpus.py`` has turned the GPUs on: ``gpus.py`` entered the function mode and patched the emulated calls.
2. The mode looks up ``Tensor.cuda`` in ``tensor_calls.py``, whose handler copies the tensor and tags it ``cuda:1``.
3. ``+`` follows the general rule in ``placement.py``, which finds one operand on ``cuda:1`` and one on the host.
4. The machine raises CUDA's error. ``rules.py`` words the finding, with the line that put each operand where it is.
5. ``refusals.py`` records the finding, and downgrades it if the script catches the error and computes on.
6. ``tracebacks.py`` removes dpaudit's frames from the error that the user sees.

The other files each emulate one part of torch:

- torch.cuda: ``cuda_calls.py``, ``cuda_classes.py``, ``rng.py`` and ``legacy.py``; for a script, ``cuda_process.py``.
- Kernels and autograd: ``kernels.py``, ``autocast.py``, ``cudnn.py``, ``backward.py`` and ``outside_mode.py``.
- Stand-ins: ``triton_kernels.py``, ``triton_numbers.py``, ``flash_attention.py``, ``apex_optimizers.py`` and
  ``deepspeed_ops.py``, which share ``fused_adam.py``. ``absent_packages.py`` supplies packages that are not installed.
- Checkpoints: ``saving.py``.
- nn.DataParallel: ``scatter_gather.py``, ``turns.py`` and ``shortcuts.py``.
- torch.distributed: ``nccl_groups.py``, ``nccl.py``, ``nccl_checks.py``, ``nccl_adapters.py``, ``nccl_work.py``,
  ``nccl_rules.py``, ``sync_batch_norm.py`` and ``dtensor.py``. ``rank_gpus.py`` finds tensors on another rank's GPU.

``gpu_only.py`` recognises the errors of what is not emulated, such as a CUDA extension.
"""
