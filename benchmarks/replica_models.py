"""The replicas' side of their benchmarks. A spare process imports this, and PyTorch with it."""

import os
import signal
import time

import numpy as np
import torch

ROWS = 1 << 17


def minilm(device, folder):
    import transformers

    model = transformers.BertModel.from_pretrained(folder).to(str(device)).eval()

    @torch.inference_mode()
    def embed(items):
        ids = torch.from_numpy(np.stack(items)).to(model.device)
        return model(ids).last_hidden_state.mean(1).cpu().numpy()

    return embed


def lookup(device):
    """Doubles numbers by a table. One that is not in it trips a device-side assert."""
    start = time.perf_counter()
    table = 2 * torch.arange(ROWS, device=str(device))

    def answer(items):
        if items == "who":
            return os.getpid(), seconds
        if items == "spin":
            return torch.cuda._sleep(200_000_000_000) if table.is_cuda else signal.pause()
        if not table.is_cuda and max(items) >= ROWS:
            os.kill(os.getpid(), signal.SIGKILL)  # the CPU has no fault that spoils a process
        return table[torch.tensor(items, device=table.device)].tolist()

    answer([0])
    seconds = time.perf_counter() - start
    return answer
