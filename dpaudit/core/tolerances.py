"""The tolerances and thresholds that decide verdicts, each with its reason. Does not import torch."""

ENOUGH_FOR_NORM = 16  # samples on each device, from which batch norm trains about as well as on the whole batch
