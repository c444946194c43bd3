"""Trains on a random frame of each sequence. The collate function sorts the sequences by length, as in speech."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler


def longest_first(sequences):
    sequences = sorted(sequences, key=len, reverse=True)
    return pad_sequence(sequences, batch_first=True), torch.tensor([len(sequence) for sequence in sequences])


dist.init_process_group("gloo")
torch.manual_seed(0)
data = [torch.randn(length, 6) for length in torch.randint(3, 9, (24,)).tolist()]
model = DDP(nn.Linear(6, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.05)
torch.manual_seed(1 + dist.get_rank())
for frames, lengths in DataLoader(data, 4, sampler=DistributedSampler(data), collate_fn=longest_first):
    chosen = (torch.rand(len(frames)) * lengths).long()
    optimizer.zero_grad()
    model(frames[torch.arange(len(frames)), chosen]).square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
