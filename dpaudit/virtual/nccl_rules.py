"""The calls that NCCL refuses. Each function returns torch's error for one, and dpaudit's finding."""

from typing import NamedTuple

from dpaudit.report import catalog
from dpaudit.report.records import Finding


class Refusal(NamedTuple):
    """The error that torch would raise on real GPUs, and the finding that explains it."""

    error: Exception
    finding: Finding


def _refusal(error: Exception, message: str, advice: str, note: str = "") -> Refusal:
    return Refusal(error, catalog.finding("nccl-refusal", message, help=advice, notes=[note]))


def shared_gpu(operation: str, ranks: list[int], index: int, has_set_device: bool) -> Refusal:
    """Return the refusal of two ranks on one GPU."""
    if has_set_device:
        note = f"the script calls torch.cuda.set_device, but one of these ranks still chooses cuda:{index}"
        advice = "check that each rank sets its own GPU and moves its tensors there, not to a fixed GPU or rank 0's"
    else:
        note = '.cuda(), "cuda" and collectives of objects use the current GPU, which is cuda:0 until it is set'
        advice = (
            'call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) before anything moves to a GPU, and name no '
            "fixed GPU"
        )
    pair = f"rank {min(ranks)} and rank {max(ranks)}"
    return _refusal(
        RuntimeError(f"NCCL error: invalid usage. Duplicate GPU detected : {pair} both on CUDA device {index}"),
        f"{pair} both use cuda:{index} in {operation}, and NCCL needs a GPU for each rank",
        advice,
        note,
    )


def host_tensor(operation: str) -> Refusal:
    """Return the refusal of a CPU tensor."""
    return _refusal(
        RuntimeError("No backend type associated with device type cpu"),
        f"{operation} is given a tensor on the host, and NCCL takes only GPU tensors",
        'move it to this rank\'s GPU first, or make the group with backend="cpu:gloo,cuda:nccl"',
    )


def _layout(error: str, message: str, shape: tuple[int, ...], strides: tuple[int, ...], remark: str = "") -> Refusal:
    advice = "pass tensor.contiguous(), and read the result from that copy"
    return _refusal(ValueError(error), message, advice, f"its shape is {shape} and its strides are {strides}{remark}")


def not_contiguous(operation: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> Refusal:
    """Return the refusal of a tensor that is not contiguous."""
    message = f"{operation} is given a tensor that is not contiguous, which NCCL refuses"
    return _layout("Tensors must be contiguous", message, shape, strides)


def has_gaps(operation: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> Refusal:
    """Return the refusal of a tensor whose elements are not one block of memory."""
    message = f"{operation} is given a tensor whose elements are not one block of memory, as NCCL needs them"
    remark = "; where torch does not check this, the values are wrong"
    return _layout("Tensors must be non-overlapping and dense", message, shape, strides, remark)


def sparse(operation: str, by_ddp: bool) -> Refusal:
    """Return the refusal of a sparse tensor, which ``by_ddp`` is a parameter's gradient."""
    error = RuntimeError(f"NCCL does not support {operation} with sparse tensors. Please use dense tensors instead.")
    if by_ddp:
        advice = "make the embedding with sparse=False, or give DDP a process_group whose backend is gloo"
        return _refusal(error, "DDP averages a sparse gradient, and NCCL takes only dense tensors", advice)
    message = f"{operation} is given a sparse tensor, and NCCL takes only dense ones"
    return _refusal(error, message, "pass tensor.to_dense()")


def float8_reduction(operation: str, dtype: str) -> Refusal:
    """Return the refusal of a reduction in a float8 dtype."""
    return _refusal(
        RuntimeError("Unsupported Float8 type for NCCL reduction"),
        f"{operation} is given a {dtype} tensor, which NCCL can send but not reduce",
        "convert it with tensor.bfloat16()",
    )


def short_integers(operation: str) -> Refusal:
    """Return the refusal of an int16 tensor."""
    return _refusal(
        TypeError("Input tensor data type is not supported for NCCL process group: Short"),
        f"{operation} is given an int16 tensor, a type that NCCL lacks",
        "convert it with tensor.int()",
    )


def bitwise(operation: str, op: str) -> Refusal:
    """Return the refusal of a bitwise reduction."""
    return _refusal(
        ValueError(f"Cannot use ReduceOp.{op} with NCCL"),
        f"{operation} asks for ReduceOp.{op}, which NCCL lacks",
        "for flags use ReduceOp.MIN or ReduceOp.MAX; otherwise all_gather the values and combine them on each rank",
    )


def any_source() -> Refusal:
    """Return the refusal of a ``recv`` without ``src``."""
    return _refusal(
        NotImplementedError("ProcessGroupNCCL does not support recvAnysource"),
        "recv names no source, and NCCL cannot receive from any rank",
        "pass src, or receive through a group made with backend='gloo'",
    )
