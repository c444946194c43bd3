"""An embedding with one row gets the indices 1, 2 and 3.

The CPU raises without saying which index. On a GPU the lookup returns, some later call fails with a device-side
assert, and the process cannot use CUDA again. dpaudit stops the lookup before it is launched.
"""

import torch
from torch import nn

import dpaudit


class Encoder(nn.Module):
    def __init__(self, segments):
        super().__init__()
        self.segments = nn.Embedding(segments, 768)

    def forward(self, segment_ids):
        return self.segments(segment_ids)


device = "cuda" if torch.cuda.is_available() else "cpu"
segment_ids = torch.tensor([1, 2, 3], device=device)

broken = dpaudit.compare_devices(Encoder(segments=1).to(device), segment_ids)
fixed = dpaudit.compare_devices(Encoder(segments=4).to(device), segment_ids)
print(broken, fixed, sep="\n\n")
