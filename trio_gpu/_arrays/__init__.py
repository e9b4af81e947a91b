"""Arrays: ours on the device, the caller's on the host, and other libraries'."""
