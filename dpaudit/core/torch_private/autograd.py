"""Where every backward pass starts, whichever public function asked for it."""

import torch

# (roots, gradients, ...): fills in the gradient of a scalar root, and refuses any other root that has none.
FILL_GRADIENTS = torch.autograd, "_make_grads"
# (roots, gradients, ..., accumulate_grad=)
RUN_BACKWARD = torch.autograd, "_engine_run_backward"
