"""Private names of torch.save and torch.load."""

from dpaudit.core.torch_private.lookup import Feature

_CHECKPOINTS = Feature("the virtual GPUs of tensors in checkpoints", used_by=["torch.load"])
WRITE_CHECKPOINT, READ_CHECKPOINT, LOCATION_RESTORER = _CHECKPOINTS.patch_points(
    "torch.serialization._save", "torch.serialization._load", "torch.serialization._get_restore_location"
)
UNPICKLE_STORAGE = Feature("the virtual GPUs of pickled tensors").patch_point("torch.storage._load_from_bytes")
