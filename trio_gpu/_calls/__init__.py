"""What `GpuContext`'s methods do, given its lane. A `DeviceFault` is left to the context."""
