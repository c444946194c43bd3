"""The findings for what CUDA refuses. The user's line is added where the error is raised."""

import os
from collections.abc import Sequence

from dpaudit.report import catalog, wording
from dpaudit.report.records import Finding, Location


def mixed_devices(operation: str, origins: Sequence[tuple[str, Location | None]]) -> Finding:
    """Return the finding for operands on several devices.

    ``origins`` has each device, with the line that put an operand's data there.
    """
    devices = [device for device, _ in origins]
    target = next(device for device in devices if device != "cpu")
    return catalog.finding(
        "foreign-tensor",
        f"{operation.strip('_')} mixes tensors on {wording.listing(devices)}",
        notes=[_origin(device, origin) for device, origin in origins],
        help=f"bring them to one device first, with tensor.to(other.device) or tensor.to({target!r})",
    )


def wrong_device(operation: str, wanted: str, device: str, origin: Location | None = None) -> Finding:
    """Return the finding for an operand that is on ``device`` and must be on ``wanted``."""
    return catalog.finding(
        "foreign-tensor",
        f"{operation.strip('_')} needs a tensor on {wanted}, and gets one on {device}",
        notes=[_origin(device, origin) if origin else ""],
        help="call .cpu() on it first" if wanted == "cpu" else f"move it first, with tensor.to({wanted!r})",
    )


def _origin(device: str, origin: Location | None) -> str:
    if origin is None:
        return f"the tensor on {device} " + ("was never moved to a GPU" if device == "cpu" else "has no known origin")
    return f"the tensor on {device} comes from {os.path.basename(origin.file)}:{origin.line}: {origin.source}"


def wrong_generator(operation: str, device: str, generator: str, by_default: bool) -> Finding:
    """Return the finding for a generator of another device type than the tensor that is drawn."""
    return catalog.finding(
        "foreign-tensor",
        f"{operation.strip('_')} draws on {device} from a generator on {generator}",
        notes=["the default device is a GPU, also for the samplers of a DataLoader" if by_default else ""],
        help=f"pass generator=torch.Generator({device!r}), or draw on {generator} and move the result",
    )


def wrong_gradient(source: str, wanted: str, device: str) -> Finding:
    """Return the finding for a hook or custom backward that returns a gradient on the wrong device."""
    return catalog.finding(
        "foreign-tensor",
        f"{source} returns a gradient on {device} for a tensor on {wanted}",
        help="make it on the incoming gradient's device, with torch.zeros_like(grad) or .to(grad.device)",
    )


def _unsupported(message: str, fix: str, *notes: str) -> Finding:
    return catalog.finding("unsupported-on-cuda", message, help=fix, notes=notes)


def no_kernel(operation: str, dtypes: str, takes_float32: bool, autocast: bool, recorded_on: str) -> Finding:
    """Return the finding for dtypes that CUDA has no kernel for."""
    first, *others = dtypes.split("+")
    if others:
        fix = "give its tensors one dtype, or run it under torch.autocast"
    elif takes_float32:
        fix = "call .float() on its operands" + (', inside torch.autocast("cuda", enabled=False)' if autocast else "")
    else:
        fix = "call .cpu() on its operands"
    return _unsupported(
        f"CUDA has no kernel of {operation} for {first}" + (f" with {wording.listing(others)}" if others else ""),
        fix,
        "autocast does not widen its operands" if autocast and first.endswith("float16") else "",
        f"recorded on {recorded_on}",
    )


def unsafe_to_autocast(operation: str) -> Finding:
    """Return the finding for a function that CUDA's autocast refuses, such as ``binary_cross_entropy``."""
    return _unsupported(
        f"CUDA's autocast refuses {operation}",
        'give logits to binary_cross_entropy_with_logits, or call it inside torch.autocast("cuda", enabled=False)',
    )


def half_precision_fft(operation: str) -> Finding:
    """Return the finding for a float16 FFT whose size is not a power of two."""
    return _unsupported(
        f"in float16, cuFFT computes {operation} only for sizes that are powers of two", "call .float() on its input"
    )


def no_attention_kernel() -> Finding:
    """Return the finding for attention that none of the enabled SDPA backends can compute."""
    return _unsupported(
        "none of the attention kernels that are enabled takes these inputs",
        "enable SDPBackend.EFFICIENT_ATTENTION or SDPBackend.MATH too",
        "FlashAttention and cuDNN's attention need half precision, and FlashAttention takes no mask",
    )


def flash_attention_dtypes(dtypes: Sequence[str]) -> Finding:
    """Return the finding for a query, key and value that are not all in one half-precision dtype."""
    return _unsupported(
        f"FlashAttention takes float16 or bfloat16 throughout, and gets {wording.listing(dict.fromkeys(dtypes))}",
        "cast the query, key and value to one of the two; autocast does not do so for this call",
    )


def strided_state(layer: str) -> Finding:
    """Return the finding for a recurrent layer's hidden state that is not contiguous."""
    return _unsupported(f"cuDNN's {layer} needs a contiguous initial state", "call .contiguous() on the state")


_WITHOUT_CUDNN = "run the layer inside torch.backends.cudnn.flags(enabled=False)"


def backward_in_eval(layer: str) -> Finding:
    """Return the finding for a backward through a cuDNN recurrent layer that ran in eval mode."""
    return _unsupported(
        f"backward passes through cuDNN's {layer}, which ran in eval mode",
        f"leave the layer in train mode, with dropout=0 if it is to be deterministic, or {_WITHOUT_CUDNN}",
    )


def double_backward(layer: str) -> Finding:
    """Return the finding for a second derivative of a cuDNN recurrent layer."""
    return _unsupported(f"cuDNN's {layer} has no second derivative", _WITHOUT_CUDNN)


def pinned_gpu_memory() -> Finding:
    """Return the finding for pinning a tensor that is on a GPU."""
    return _unsupported(
        "only the host's memory can be pinned, and this tensor is on a GPU",
        "leave the data on the host until it has left the loader, or drop pin_memory",
    )


def forked(operation: str, in_loader: bool) -> Finding:
    """Return the finding for GPU work in a process that was forked after CUDA was initialized."""
    process, fix = "a process", 'start it with multiprocessing.get_context("spawn"), or before anything is on a GPU'
    if in_loader:
        process = "a DataLoader worker"
        fix = 'keep the data set on the host and move each batch in the loop, or pass multiprocessing_context="spawn"'
    return _unsupported(f"{operation.strip('_')} uses a GPU in {process} that was forked after CUDA started", fix)


def wrong_gpu(index: int, owner: int, homes: Sequence[int], arrival: str, was_current: bool) -> Finding:
    """Return the finding for a rank that works on the GPUs ``homes``, and puts tensors on that of rank ``owner``."""
    if arrival == "loaded":
        cause = "a checkpoint's tensors return to the GPU that they were saved from, unless map_location names another"
        fix = 'pass map_location="cpu", or this rank\'s device, to torch.load or to the function that calls it'
    elif arrival == "unpickled":
        cause = "a pickled tensor returns to the GPU that it was on, also in all_gather_object and its kin"
        fix = "call .cpu() on the tensors before they are sent or pickled"
    elif was_current:
        cause = f'.cuda() and "cuda" mean the current GPU, which was cuda:{index} at this line'
        fix = "call torch.cuda.set_device(local_rank) before it, also in a new thread, or name this rank's device"
    else:
        cause, fix = "", "name this rank's device, and no fixed GPU"
    usual = wording.listing(f"cuda:{home}" for home in homes)
    return catalog.finding(
        "wrong-gpu",
        f"a rank that works on {usual} puts tensors on cuda:{index}, which is the GPU of rank {owner}",
        notes=[cause, "each rank that does so takes memory there, for the tensors and for a CUDA context of its own"],
        help=fix,
    )


def no_such_gpu(index: int, count: int, made: int, visible: str | None) -> Finding:
    """Return the finding for a device index out of range.

    The process sees ``count`` of the ``made`` virtual GPUs. ``visible`` is the script's own value of
    CUDA_VISIBLE_DEVICES.
    """
    more = f"; if the real machine has that GPU, give dpaudit at least {index + 1}" if count == made else ""
    return _unsupported(
        f"cuda:{index} is asked for, and the process sees {wording.count(count, 'GPU')}",
        f"choose an index below torch.cuda.device_count(), such as the local rank{more}",
        "" if visible is None else f"CUDA_VISIBLE_DEVICES is {visible!r}, and those it names are numbered from 0",
    )
