"""The calls whose kernels ``measure.py`` looks into: layers, losses, tensor methods, attention and optimizers."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
N = 16  # the batch size

# Expressions of x, which has the shape that their key gives, and of the names in `scope`.
EXPRESSIONS = {
    (N, 256, 1024): """
        x.sum(); x.sum(0); x.sum(1); x.sum(-1); x.sum((0, 1)); x.mean(); x.mean(1); x.mean(-1); x.mean((0, 1))
        x.var(-1); x.std(); x.norm(); x.norm(dim=-1); x.amax(-1); x.max(1)[0]; x.max(); x.min(); x.argmax(-1)
        x.prod(-1); x.sum(-1, dtype=torch.float32); x.logsumexp(-1); x.cumsum(1); x.cumprod(-1); x.logcumsumexp(-1)
        x.cummax(1)[0]; x.softmax(-1); x.softmax(1); x.log_softmax(-1); x.log_softmax(1)
        x.softmax(-1, dtype=torch.float32); x.log_softmax(-1, dtype=torch.float32); x.sort(-1)[0]; x.flatten().sort()[0]
        x.flatten(1).sort()[0]; x.topk(8)[0]; x.flatten(1).topk(1000)[0]; x.median(-1)[0]; x.median(); x.kthvalue(3)[0]
        x.flip(1); x.roll(1, 1); x.roll((1, 1), (1, 2)); x.tril(); x.triu(); x.repeat(2, 1, 1)
        x.repeat_interleave(2, 1); torch.cat([x, x], -1); torch.stack([x, x]); torch.cat([x, x.float()]); x[:, ::2] * 2
        x[:, 0] * 2; x.chunk(2, -1)[0] * 2; x.unbind(1)[0] * 2; x[x > 0]; x[:, ids(128)]; x.index_select(1, ids(128))
        x.gather(1, ids(*x.shape)); x.scatter(1, ids(*x.shape), x); x.scatter_add(1, ids(*x.shape), x)
        x.scatter_reduce(1, ids(*x.shape), x, "amax"); (x > 0).nonzero(); (x > 0).sum()
        x.index_add(1, ids(x.shape[1]), x); x.masked_fill(x > 0, 0); x.masked_scatter(x > 0, x); x.masked_select(x > 0)
        torch.where(x > 0, x, 0); ids(*x.shape).unique(); ids(*x.shape).flatten().bincount(); (x > 0).any()
        (x > 0).all(); x @ new(x.shape[-1], 512); x @ x.mT; x[..., ::2] @ new(x.shape[-1] // 2, 64)
        x[..., ::2] @ x[..., ::2].mT; F.linear(x, new(768, x.shape[-1]), new(768))
        F.linear(x, new(4096, x.shape[-1]), new(4096)); x @ new(x.shape[-1])
        F.layer_norm(x, x.shape[-1:], new(x.shape[-1]), new(x.shape[-1])); F.rms_norm(x, x.shape[-1:], new(x.shape[-1]))
        F.normalize(x, dim=-1); F.cosine_similarity(x, x); torch.cdist(x, x); torch.cdist(x[..., :8], x[..., :8], 1)
        F.dropout(x); F.gelu(x); F.silu(x); F.relu(x); F.leaky_relu(x); F.elu(x); F.mish(x); F.softplus(x); F.glu(x)
        F.hardswish(x); F.hardsigmoid(x); F.relu6(x); F.logsigmoid(x); F.prelu(x, new(1)); x.sigmoid(); x.tanh()
        x.pow(2); x.clamp(0, 1); x * x.float(); x.double(); F.mse_loss(x, x.detach()); F.l1_loss(x, x.detach())
        F.huber_loss(x, x); F.smooth_l1_loss(x, x.detach()); F.binary_cross_entropy_with_logits(x, x.detach())
        F.kl_div(x, x.detach()); F.binary_cross_entropy(x.sigmoid(), x.detach().sigmoid())
        F.cross_entropy(x.flatten(0, 1), ids(N * x.shape[1])); F.cross_entropy(x, ids(N, x.shape[2]))
        F.cross_entropy(x.flatten(0, 1), ids(N * x.shape[1]), label_smoothing=0.1)
        F.ctc_loss(x.transpose(0, 1).log_softmax(-1), ids(N, 20) + 1, [x.shape[1]] * N, [20] * N)
        F.one_hot(ids(N, 4096)); F.embedding(ids(N, 4096), x[0]); F.embedding(ids(N, 128), x.flatten(0, 1))
        F.embedding_bag(ids(4096, 32), x[0]); torch.fft.rfft(x).abs(); torch.fft.fft2(x).abs()
        torch.fft.irfft(torch.fft.rfft(x)); x.flatten(0, 1).abs().multinomial(1); F.max_pool1d(x, 2); F.avg_pool1d(x, 2)
        F.interpolate(x, scale_factor=2.0, mode="linear"); F.pad(x, (2, 2), "reflect")
        layer(nn.BatchNorm1d, x.shape[1])(x); layer(nn.LSTMCell, x.shape[-1], 512)(x.flatten(0, 1))[0]
        torch.randn_like(x); layer(nn.GRUCell, x.shape[-1], 512)(x.flatten(0, 1)); torch.rand_like(x).bernoulli()
        torch.randperm(2**22, device=DEVICE); torch.linalg.inv(x[..., :256]); torch.linalg.qr(x)[0]
        torch.linalg.solve(x[..., :256], x); x.unfold(1, 4, 2) * 2
    """,
    (N, 64, 64, 64): """
        layer(nn.BatchNorm2d, 64)(x); layer(nn.BatchNorm2d, 64).eval()(x); layer(nn.GroupNorm, 8, 64)(x)
        x.sum((0, 2, 3)); layer(nn.InstanceNorm2d, 64, affine=True)(x); F.max_pool2d(x, 2); F.avg_pool2d(x, 2)
        F.adaptive_avg_pool2d(x, 1); F.adaptive_avg_pool2d(x, 7); F.adaptive_max_pool2d(x, 7)
        F.interpolate(x, scale_factor=2.0); F.dropout2d(x); F.interpolate(x, scale_factor=2.0, mode="bilinear")
        F.interpolate(x, scale_factor=2.0, mode="bicubic"); F.pixel_shuffle(x, 2); F.pixel_unshuffle(x, 2)
        F.pad(x, (1, 1, 1, 1)); F.pad(x, (1, 1, 1, 1), "reflect"); F.pad(x, (1, 1, 1, 1), "replicate"); F.unfold(x, 3)
        F.grid_sample(x, new(N, 64, 64, 2)); x.softmax(1); F.cross_entropy(x, ids(N, 64, 64))
        layer(nn.Conv2d, 64, 64, 3)(x); layer(nn.Conv2d, 64, 64, 3, groups=64)(x)
    """,
    (N, 32, 16, 32, 32): """
        layer(nn.BatchNorm3d, 32)(x); layer(nn.InstanceNorm3d, 32, affine=True)(x); layer(nn.GroupNorm, 8, 32)(x)
        F.max_pool3d(x, 2); F.avg_pool3d(x, 2); F.adaptive_avg_pool3d(x, 1); F.adaptive_avg_pool3d(x, 3)
        F.interpolate(x, scale_factor=2.0); F.interpolate(x, scale_factor=2.0, mode="trilinear"); x.sum((0, 2, 3, 4))
        F.cross_entropy(x, ids(N, 16, 32, 32)); layer(nn.Conv3d, 32, 32, 3)(x)
        layer(nn.ConvTranspose3d, 32, 16, 2, 2)(x)
    """,
}


def evaluate(expression: str, shape: tuple[int, ...], dtype: torch.dtype, is_permuted: bool) -> None:
    """Run an expression forward and backward. A permuted x has its second axis last in memory."""

    def new(*sizes: int) -> torch.Tensor:
        return torch.randn(sizes, device=DEVICE, dtype=dtype, requires_grad=True)

    scope = {
        "new": new,
        "x": new(shape[0], *shape[2:], shape[1]).movedim(-1, 1) if is_permuted else new(*shape),
        "ids": lambda *sizes: torch.randint(16, sizes, device=DEVICE),
        "layer": lambda cls, *args, **kwargs: cls(*args, **kwargs, device=DEVICE, dtype=dtype),
    }
    result = eval(expression, {**globals(), "F": F, **scope})
    if result.requires_grad:
        result.backward(torch.ones_like(result))


def attend(dtype: torch.dtype, backend: Any, width: int, key_heads: int, mask: str, dropout: float) -> None:
    query, key, value = (
        torch.randn(N, 500, heads, width, device=DEVICE, dtype=dtype, requires_grad=True).transpose(1, 2)
        for heads in (8, key_heads, key_heads)
    )
    masks = {
        "padding": lambda: torch.ones(N, 1, 500, 500, device=DEVICE, dtype=torch.bool),
        "learned": lambda: torch.zeros(1, 8, 500, 500, device=DEVICE, dtype=dtype, requires_grad=True),
    }
    given = masks[mask]() if mask in masks else None
    with sdpa_kernel(backend) if backend else nullcontext():
        result = F.scaled_dot_product_attention(
            query, key, value, given, dropout, mask == "causal", enable_gqa=key_heads != 8
        )
    result.backward(torch.ones_like(result))


def step(optimizer_class: Any, options: dict[str, Any]) -> None:
    weights = [nn.Parameter(torch.ones(N * 64, 1024, device=DEVICE)) for _ in range(2)]
    optimizer, scaler = optimizer_class(weights, **options), torch.amp.GradScaler(DEVICE)
    scaler.scale(sum(weight.sum() for weight in weights)).backward()
    nn.utils.clip_grad_norm_(weights, 1.0)
    scaler.step(optimizer)
    scaler.update()


def kernel_samples() -> Iterator[tuple[str, Callable[[], None]]]:
    """Yield each sample's name, and a function that runs it."""
    dtypes = torch.float32, torch.bfloat16
    for name in ("SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "RMSprop", "Adafactor"):
        if hasattr(torch.optim, name):
            yield name, partial(step, getattr(torch.optim, name), {})
    yield "fused AdamW", partial(step, torch.optim.AdamW, {"fused": True})
    for dtype, is_permuted, (shape, text) in itertools.product(dtypes, (False, True), EXPRESSIONS.items()):
        for expression in filter(None, map(str.strip, text.replace("\n", ";").split(";"))):
            yield f"{expression} {dtype} {is_permuted}", partial(evaluate, expression, shape, dtype, is_permuted)
    for rows, columns in itertools.product((512, 4096, 32768, 262144), (8, 64, 768, 3072, 32000)):
        if rows * columns <= N * 2**24:
            yield f"sum {rows} {columns}", partial(evaluate, "x.detach().sum(0)", (rows, columns), dtypes[1], False)
    backends = None, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
    for case in itertools.product(dtypes, backends, (64, 36), (8, 2), ("none", "padding", "learned"), (0.0, 0.1)):
        if case[1] is None or (case[0] is torch.bfloat16 and case[2] == 64 and case[4] == "none"):
            yield f"attention {case}", partial(attend, *case)
