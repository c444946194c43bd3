"""Virtual GPUs, backed by the CPU or by one real GPU."""
