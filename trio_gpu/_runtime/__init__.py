"""Who waits for which sync, and which memory is still in use. Nothing here knows about CUDA.

One `Host` for each device lives as long as the process, with the pools and the loaded kernels.
Each `open_gpu_executor` adds a `Scheduler`, and each of its contexts a `Lane`.
"""
