"""Which checks apply to which operations. A name stands for all its overloads and its in-place form."""

from collections.abc import Callable
from functools import partial

from dpaudit.core.torch_private import operator_tables
from dpaudit.ops.checks import indices, order, values
from dpaudit.ops.checks.indices import Arguments, Problems

Check = Callable[[Arguments], Problems]


def _table(*rows: tuple[str, Check]) -> dict[str, list[Check]]:
    table: dict[str, list[Check]] = {}
    for names, check in rows:
        for name in names.split():
            table.setdefault(name, []).append(check)
    return table


# The CPU raises. A GPU asserts, or returns some number.
FATAL = _table(
    ("embedding embedding_renorm embedding_bag", indices.embedding),
    ("embedding_bag", indices.bag_offsets),
    ("gather scatter scatter_add scatter_reduce", indices.gather_or_scatter),
    ("index_select index_add index_copy index_reduce", indices.slices),
    ("index_fill", partial(indices.slices, wraps=True)),
    ("index index_put", indices.subscripts),
    ("take put", indices.elements),
    ("max_unpool2d max_unpool3d", indices.unpooled),
    ("masked_scatter", indices.masked_source),
    ("cross_entropy_loss nll_loss_nd nll_loss nll_loss2d multi_margin_loss", indices.class_targets),
    ("multilabel_margin_loss", partial(indices.class_targets, lowest=-1)),
    ("one_hot", indices.one_hot),
    ("binary_cross_entropy", values.binary_cross_entropy),
    ("bernoulli", values.bernoulli),
    ("multinomial", values.multinomial),
    ("poisson", values.poisson),
    ("repeat_interleave", values.repeats),
    (operator_tables.ASSERT_ASYNC, values.assertion),
    ("div floor_divide remainder fmod", values.integer_division),
)

# Some CPU kernels of these read out of bounds, so a fault cannot be confirmed by running them.
UNGUARDED_ON_CPU = {"embedding_bag"}

# Every device returns, but not the same.
SILENT = _table(
    ("_to_copy copy", values.cast),
    ("scatter", order.scatter),
    ("index_copy", order.index_copy),
    ("index_put", order.index_put),
    ("put", order.put),
    ("topk", order.topk),
    ("sort argsort", order.sort),
    ("mode", order.mode),
)

# Only their sizes are checked. Operations called inside a listed one are its own business and are not checked,
# which is why those that sort internally are here too.
_SIZED = """
    argmax argmin max min amax amin aminmax sum nansum mean prod var std any all norm linalg_vector_norm logsumexp
    cumsum cumprod cummax cummin nonzero masked_select add sub mul cat flip roll triu tril
    softmax log_softmax
    linear matmul mm bmm addmm baddbmm convolution im2col col2im pad
    max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool2d adaptive_avg_pool3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
    _unique _unique2 unique_dim msort median nanmedian kthvalue quantile nanquantile isin randperm _coalesce
"""

# Each device builds these from kernels of its own, so compare_devices replays them whole, gradients included.
_WHOLE = """
    scaled_dot_product_attention lstm gru rnn_tanh rnn_relu lstm_cell gru_cell ctc_loss embedding_bag log_sigmoid
    batch_norm instance_norm layer_norm group_norm rms_norm _weight_norm grid_sampler
"""
COMPARED_WHOLE = set(_WHOLE.split())

INTERCEPTED = frozenset({*FATAL, *SILENT, *_SIZED.split(), *COMPARED_WHOLE})
NEVER_FATAL = INTERCEPTED - FATAL.keys()
