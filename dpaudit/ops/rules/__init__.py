"""Rules for single operations, and for the CPU against the GPU."""
