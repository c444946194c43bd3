"""The names of torch's internal operators, in the groups that the checks of single operations treat alike.

They are only compared with the name of an operator that is running, so one that a release lacks does no harm.
"""

TO_COPY = "_to_copy"  # behind Tensor.to
TRANSFERS = (TO_COPY, "copy_")
ASSERT_ASYNC = "_assert_async"
INDEX_PUT = ("index_put", "_index_put_impl")
PACK_PADDED_SEQUENCE = "_pack_padded_sequence"
SVD, EIGH = "_linalg_svd", "_linalg_eigh"
EIG = ("linalg_eig", "_linalg_eigvals", "linalg_eigvals")

# The names by which users know them.
PUBLIC_NAMES = {
    TO_COPY: "to",
    "cross_entropy_loss": "cross_entropy",
    "nll_loss_nd": "nll_loss",
    "embedding_renorm_": "embedding",
    SVD: "svd",
    EIGH: "eigh",
    "native_dropout": "dropout",
    "index": "indexing",
    "index_put_": "index assignment",
}

CONVOLUTIONS = ("convolution", "_convolution", "convolution_backward")
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
# Operators that multiply matrices inside, which a GPU may do in TF32.
MATRIX_PRODUCTS = (
    *("mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "_addmm_activation", "_trilinear", "_euclidean_dist"),
    *("_cdist_forward", "linalg_pinv", "linalg_matrix_exp", "lstm_cell", "gru_cell", "scaled_dot_product_attention"),
    *("_native_multi_head_attention", "_transformer_encoder_layer_fwd", "affine_grid_generator"),
    *CONVOLUTIONS,
    *RECURRENT,
)

# Operators whose result holds whatever was in that memory before.
UNINITIALIZED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# Operators that allocate or rearrange memory, and compute nothing.
NOT_ARITHMETIC = {
    *UNINITIALIZED,
    *("_unsafe_view", "_pin_memory", "record_stream", "set_", "resize_", "_cudnn_rnn_flatten_weight"),
}
# The namespaces of operators that must not run twice.
UNREPEATABLE_NAMESPACES = ("c10d", "_c10d_functional", "c10d_functional", "profiler")

# How many leading outputs mean something. The rest are workspace, or are filled on one device only.
MEANINGFUL_OUTPUTS = {
    **dict.fromkeys(("embedding_bag", "linalg_lstsq", "_linalg_det", "_linalg_solve_ex"), 1),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward", "multilabel_margin_loss_forward"), 1),
    **dict.fromkeys(("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training"), 1),
    "_linalg_slogdet": 2,
}


def is_device_specific(name: str, *, on_gpu: bool) -> bool:
    """Return whether torch chose this aten operator for its device, and would take another route on the other."""
    if on_gpu:
        return name.startswith(("_", "cudnn", "miopen", "conv_depthwise"))
    return any(part in name for part in ("mkldnn", "slow_conv", "for_cpu", "_add_relu"))
