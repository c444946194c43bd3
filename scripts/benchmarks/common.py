"""The benchmark model and the timer."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch
from transformers import BertConfig, BertModel


def bert(layers: int = 4) -> torch.nn.Module:
    """A BERT of width 256 with the standard vocabulary and random weights, in eval mode."""
    torch.manual_seed(0)
    config = BertConfig(hidden_size=256, num_hidden_layers=layers, num_attention_heads=4, intermediate_size=1024)
    return BertModel(config).eval()


def tokens(batch: int = 8) -> torch.Tensor:
    return torch.randint(30522, (batch, 64), generator=torch.Generator().manual_seed(0))


def median_seconds(jobs: Mapping[str, Callable[[], object]], rounds: int = 9) -> dict[str, float]:
    """Each job's median time. The jobs take turns, so that drift in the machine's speed hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
