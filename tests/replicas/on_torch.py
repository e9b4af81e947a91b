"""Real faults, and kernels that do not end in time."""

import os

import torch

from .setups import record, run_anything


def setup(device):
    global table
    table = torch.arange(100, device=str(device))
    look_up([0])
    return run_anything(device)


def look_up(indices):
    return table[torch.tensor(indices, device=table.device)].cpu()


def fault_and_return():
    table[torch.tensor([1000], device=table.device)]


def spin_and_return(gate=None):
    torch.cuda._sleep(200_000_000_000)  # about 100 s
    if gate:
        record(f"{gate}.pid", os.getpid())


def run_out_of_memory():
    torch.empty(1 << 45, device=table.device)


def leave_on_the_device():
    return {"table": table}


def gpus():
    return torch.cuda.device_count()
