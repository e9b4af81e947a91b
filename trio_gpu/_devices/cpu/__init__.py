"""The CPU device: the same kernels as native code, on queues that run later, as a GPU's do."""
