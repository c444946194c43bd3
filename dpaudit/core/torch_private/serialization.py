"""Private names of torch.save and torch.load."""

import torch

WRITE_CHECKPOINT = (torch.serialization, "_save")
READ_CHECKPOINT = (torch.serialization, "_load")
UNPICKLE_STORAGE = (torch.storage, "_load_from_bytes")
LOCATION_RESTORER = (torch.serialization, "_get_restore_location")
