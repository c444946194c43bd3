"""The error band of the memory that a job needs. A tolerance is relative unless its comment says otherwise."""

MEMORY_BELOW = 0.03  # under the peak of the requested bytes, which leaves out fragmentation and cuDNN's workspaces
MEMORY_ABOVE = 0.08  # over the replay's least limit; fragmentation moved that by up to 7.2% from an H100's own events
MEMORY_UNMEASURED = 0.04  # more, for several GPUs or other allocator settings, which were not checked on hardware
OVERHEAD_BELOW = 512 * 2**20  # absolute; the context is smaller on cards with fewer multiprocessors than an H100
OVERHEAD_ABOVE = 128 * 2**20  # absolute; it varied by this much between jobs, with the kernels that they load
NCCL_ABOVE = 2**30  # absolute; NCCL's buffers grow with peers and communicators, and only one rank was measured
