"""Child processes that each see one device, so that a fault or a runaway kernel can be killed.

| File | Its job |
|---|---|
| `api` | `open_replicas` and `Replicas`. |
| `supervisor` | Starting replicas, and replacing those that are lost. |
| `dispatcher` | Which call goes to which replica, and what becomes of it. |
| `devices` | Which GPUs the names mean. |
| `process` | One child process, as its parent sees it. |
| `child` | What that process runs. |
| `packing`, `channel` | How objects become messages, and how messages cross. |
"""
