"""A one-hot routine written for a vector of labels gets a batch of label images.

torch says that the numbers of dimensions differ. dpaudit says which shape would fit.
"""

import torch

import dpaudit

CLASSES = 5


def one_hot(labels):
    return torch.zeros(len(labels), CLASSES, device=labels.device).scatter_(1, labels, 1.0)


def one_hot_of_any_shape(labels):
    return torch.zeros(len(labels), CLASSES, *labels.shape[2:], device=labels.device).scatter_(1, labels, 1.0)


labels = torch.randint(CLASSES, (32, 1, 112, 112))
broken = dpaudit.compare_devices(one_hot, labels)
fixed = dpaudit.compare_devices(one_hot_of_any_shape, labels)

# A source that is larger than its index looks like the same mistake, but is legal.
index, source = torch.rand(256, 8).topk(4).indices, torch.randn(256, 8)
legal = dpaudit.compare_devices(torch.scatter, (torch.zeros(256, 8), 1, index, source))
print(broken, fixed, legal, sep="\n\n")
