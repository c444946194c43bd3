"""Training jobs for the benchmarks of ``dpaudit fit``: ``python fit_jobs.py NAME`` takes three steps of one."""

import itertools
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn, optim
from torch.nn import functional as F


class Job(NamedTuple):
    model: Callable[[], nn.Module]
    input_shape: tuple[int, ...]  # two axes are tokens
    optimizer: Callable[..., optim.Optimizer] = optim.AdamW
    autocast: torch.dtype | None = None


class Recurrent(nn.Module):
    def __init__(self, layer: type[nn.RNNBase], width: int, **options: Any) -> None:
        super().__init__()
        self.embedding, self.layer = nn.Embedding(5000, 256), layer(256, width, **options)
        self.head = nn.Linear(options.get("proj_size", width) * (2 if options.get("bidirectional") else 1), 200)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.layer(self.embedding(tokens))[0])


class Packed(Recurrent):
    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        lengths = torch.linspace(len(tokens), 10, tokens.shape[1]).long()
        return self.head(self.layer(nn.utils.rnn.pack_padded_sequence(self.embedding(tokens), lengths))[0].data)


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def stages(dims: int, widths: tuple[int, ...], norm: Callable[[int], nn.Module], depthwise: bool = False) -> nn.Module:
    convolution, layers = getattr(nn, f"Conv{dims}d"), []
    for inputs, width in itertools.pairwise(widths):
        inner = convolution(width, width, 3, padding=1, groups=width if depthwise else 1)
        layers += [convolution(inputs, width, 3, 2, 1), norm(width), nn.SiLU()]
        layers += [Residual(inner, norm(width), nn.ReLU(), convolution(width, width, 1))]
    return nn.Sequential(*layers)


def decoder(dims: int, widths: tuple[int, ...]) -> nn.Module:
    grow = getattr(nn, f"ConvTranspose{dims}d")
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(layer for pair in pairs for layer in (grow(*pair, 4, 2, 1), nn.LeakyReLU())))


def encoder(width: int, layers: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True)
    return nn.Sequential(nn.Embedding(5000, width), nn.TransformerEncoder(layer, layers), nn.RMSNorm(width))


def wide() -> nn.Module:
    return nn.Sequential(nn.Embedding(5000, 4096), *(Residual(nn.Linear(4096, 4096), nn.GELU()) for _ in range(10)))


def language_model(family: str, **sizes: int) -> nn.Module:
    import transformers

    config = transformers.AutoConfig.for_model(family, use_cache=False, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


SMALL = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 4, "num_attention_heads": 16}
MOMENTUM, GROUP_NORM = partial(optim.SGD, momentum=0.9), partial(nn.GroupNorm, 8)
JOBS = {
    "gru": Job(partial(Recurrent, nn.GRU, 1024, num_layers=2), (256, 128), optim.RMSprop),
    "gru_both_ways": Job(partial(Recurrent, nn.GRU, 512, num_layers=3, bidirectional=True), (200, 128)),
    "lstm_dropout": Job(partial(Recurrent, nn.LSTM, 768, num_layers=4, dropout=0.2, batch_first=True), (96, 300)),
    "lstm_half": Job(partial(Recurrent, nn.LSTM, 1024, bidirectional=True), (400, 128), autocast=torch.float16),
    "rnn": Job(partial(Recurrent, nn.RNN, 2048, num_layers=2), (256, 128), MOMENTUM),
    "packed": Job(partial(Packed, nn.LSTM, 512, num_layers=2, bidirectional=True), (300, 256), optim.ASGD),
    "projected": Job(partial(Recurrent, nn.LSTM, 1024, num_layers=2, proj_size=256), (200, 128)),
    "packed_gru": Job(partial(Packed, nn.GRU, 768, num_layers=3), (200, 192)),
    "projected_both_ways": Job(partial(Recurrent, nn.LSTM, 768, proj_size=384, bidirectional=True), (160, 128)),
    "upsampler": Job(partial(decoder, 2, (256, 192, 96, 3)), (96, 256, 28, 28), MOMENTUM),
    "audio": Job(partial(stages, 1, (1, 128, 256, 512), nn.BatchNorm1d), (32, 1, 32000)),
    "depthwise": Job(partial(stages, 2, (3, 96, 192, 384), nn.BatchNorm2d, True), (64, 3, 224, 224), optim.NAdam),
    "images_half": Job(partial(stages, 2, (3, 128, 256), GROUP_NORM), (32, 3, 256, 256), autocast=torch.bfloat16),
    "volumes": Job(partial(stages, 3, (1, 32, 64, 128), nn.InstanceNorm3d), (8, 1, 128, 128, 128), MOMENTUM),
    "video_half": Job(partial(stages, 3, (3, 64, 128), nn.BatchNorm3d), (16, 3, 32, 128, 128), autocast=torch.float16),
    "generator": Job(partial(decoder, 2, (512, 256, 128, 64, 3)), (128, 512, 16, 16), optim.Adam),
    "volume_decoder": Job(partial(decoder, 3, (128, 64, 32, 4)), (16, 128, 16, 16, 16), optim.Adamax),
    "encoder": Job(partial(encoder, 512, 6), (32, 500), optim.RAdam),
    "encoder_half": Job(partial(encoder, 768, 6), (32, 512), optim.Adagrad, torch.float16),
    "adadelta": Job(wide, (8, 128), optim.Adadelta),
    "rprop": Job(wide, (8, 128), optim.Rprop),
    "amsgrad": Job(wide, (8, 128), partial(optim.Adam, amsgrad=True), torch.bfloat16),
    "mistral": Job(partial(language_model, "mistral", **SMALL), (8, 1024), autocast=torch.bfloat16),
    "neox": Job(partial(language_model, "gpt_neox", **SMALL), (4, 512)),
}
TINY_LLAMA = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}
FUSED = partial(optim.AdamW, fused=True)
# With their allocated peaks on an H100, under torch 2.11 and transformers 5.17.
RECORDED = {
    "gpt2": (Job(partial(language_model, "gpt2"), (8, 1024)), 15_173_776_896),
    "gpt2_half": (Job(partial(language_model, "gpt2"), (16, 1024), FUSED, torch.bfloat16), 24_795_388_928),
    "llama_1b": (
        Job(partial(language_model, "llama", **TINY_LLAMA), (4, 2048), autocast=torch.bfloat16),
        38_054_445_568,
    ),
}
# For the benchmark of speed, sharded over the ranks.
LLAMAS = {
    "7b": {},
    "70b": {
        **{"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80},
        **{"num_attention_heads": 64, "num_key_value_heads": 8},
    },
}


def loss_of(model: nn.Module, shape: tuple[int, ...], device: str) -> torch.Tensor:
    x = torch.randint(5000, shape, device=device) if len(shape) == 2 else torch.randn(shape, device=device)
    if hasattr(model, "config"):
        return model(x, labels=x).loss
    output = model(x)
    return F.mse_loss(output, torch.zeros_like(output))


def train(model: nn.Module, optimizer: optim.Optimizer, job: Job, device: str = "cuda", steps: int = 3) -> None:
    for _ in range(steps):
        with torch.autocast(device, job.autocast, enabled=job.autocast is not None):
            loss = loss_of(model, job.input_shape, device)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def run(name: str) -> None:
    if name not in LLAMAS:
        job = JOBS.get(name) or RECORDED[name][0]
        with torch.device("cuda"):
            model = job.model()
    else:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        torch.distributed.init_process_group("nccl")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        job = Job(partial(language_model, "llama", **LLAMAS[name]), (1, 2048))
        model = job.model()
        for unit in (*model.get_submodule("model.layers").children(), model):
            fully_shard(unit, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    train(model, job.optimizer(model.parameters(), lr=1e-5), job)


if __name__ == "__main__":
    run(sys.argv[1])
