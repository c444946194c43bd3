"""Private names of torch's pytree, which walks nested containers, including those that libraries register."""

from dpaudit.core.torch_private.lookup import required

tree_leaves = required("torch.utils._pytree.tree_leaves")
tree_map = required("torch.utils._pytree.tree_map")
