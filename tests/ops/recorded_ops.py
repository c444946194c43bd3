"""Tiny operations whose outcome on the CPU and on an H100 was recorded. Each takes a device."""

import torch
import torch.nn.functional as F

OPS = {}
NAN, INF = float("nan"), float("inf")


def op(function):
    OPS[function.__name__] = function
    return function


def noise(device, *shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(device)


def on(device, values, dtype=None):
    return torch.tensor(values, dtype=dtype).to(device)


# ---- invalid index or value: CPU raises; CUDA reportedly asserts


@op
def embedding_index_past_end(device):
    return F.embedding(on(device, [0, 4, 7]), noise(device, 7, 3))


@op
def gather_index_past_end(device):
    return noise(device, 2, 5).gather(1, on(device, [[1], [5]]))


@op
def scatter_index_past_end(device):
    return torch.zeros(2, 5, device=device).scatter_(1, on(device, [[2], [6]]), 1.0)


@op
def index_select_negative_index(device):
    return noise(device, 4, 2).index_select(0, on(device, [1, -1]))


@op
def tensor_index_past_end(device):
    return noise(device, 6)[on(device, [2, 6])]


@op
def cross_entropy_target_past_end(device):
    return F.cross_entropy(noise(device, 3, 4), on(device, [1, 4, 2]))


@op
def one_hot_class_past_end(device):
    return F.one_hot(on(device, [0, 2, 3]), num_classes=3)


@op
def bce_input_nan(device):
    return F.binary_cross_entropy(on(device, [0.3, NAN]), on(device, [0.0, 1.0]))


@op
def multinomial_infinite_weight(device):
    return torch.multinomial(on(device, [0.2, 0.5, INF]), 1)


# ---- invalid input: CPU raises; CUDA reportedly returns a number


@op
def multilabel_margin_target_past_end(device):
    return F.multilabel_margin_loss(noise(device, 2, 3), on(device, [[0, 4, -1], [1, -1, -1]]))


@op
def integer_floor_divide_by_zero(device):
    return on(device, [9, 14]) // on(device, [2, 0])


@op
def integer_remainder_by_zero(device):
    return on(device, [9, 14]) % on(device, [0, 4])


# ---- several writes to one place


@op
def scatter_duplicate_indices(device):
    source = torch.arange(600.0).to(device)
    return torch.zeros(3, device=device).scatter_(0, source.long() % 3, source)


@op
def index_put_duplicate_indices(device):
    source = torch.arange(600.0).to(device)
    return torch.zeros(5, device=device).index_put_((source.long() % 5,), source)


# ---- ties and unspecified order


@op
def topk_ties(device):
    return (torch.arange(40) % 4).float().to(device).topk(6).indices


@op
def topk_unsorted_order(device):
    return noise(device, 30).topk(8, sorted=False).indices


@op
def argsort_ties(device):
    return (torch.arange(24) % 3).float().to(device).argsort()


@op
def argmax_ties(device):
    return (torch.arange(300) % 7).float().to(device).argmax()


@op
def mode_ties(device):
    return on(device, [[8, 5, 8, 5, 1, 0], [4, 4, 9, 9, 6, 6]]).mode(1).values


# ---- precision


@op
def conv_default_tf32(device):
    return F.conv2d(noise(device, 4, 64, 16, 16), noise(device, 64, 64, 3, 3, seed=1))


@op
def matmul_opt_in_tf32(device):
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        return (noise(device, 128, 128) + 3000) @ torch.eye(128, device=device)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


@op
def cumsum_accumulator_width(device):
    return (noise(device, 50_000) + 0.1).cumsum(0)


# ---- float to integer outside the target's range


@op
def cast_nan_to_int32(device):
    return on(device, [2.5, NAN]).int()


@op
def cast_inf_to_int64(device):
    return on(device, [INF, -INF, 1e30]).long()


@op
def cast_negative_to_uint8(device):
    return on(device, [-7.5, -1.0, 300.0]).to(torch.uint8)


# ---- missing on one device


@op
def integer_matmul(device):
    square = torch.arange(9).view(3, 3).to(device)
    return square @ square


@op
def histogram(device):
    return torch.histogram(noise(device, 50), bins=5).hist


@op
def histc_of_integers(device):
    return torch.histc(on(device, [0, 1, 1, 3]), bins=4, min=0, max=3)


# ---- another algorithm or generator


@op
def svd_vector_signs(device):
    return torch.linalg.svd(noise(device, 6, 4), full_matrices=False).U


@op
def lstsq_rank_deficient(device):
    half = noise(device, 6, 2)
    return torch.linalg.lstsq(torch.cat([half, half], 1), noise(device, 6, 1, seed=1)).solution


@op
def same_seed_randn(device):
    return torch.randn(5, device=device, generator=torch.Generator(device).manual_seed(3))
