"""Correct models, each with its arguments."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

SMALL = {"vocab_size": 100, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def text(left_padded=False, labels=False):
    ids, mask = torch.randint(3, 100, (3, 12)), torch.ones(3, 12, dtype=torch.long)
    mask[1, slice(4) if left_padded else slice(8, None)] = 0
    return {"input_ids": ids, "attention_mask": mask} | ({"labels": ids.masked_fill(mask == 0, -100)} if labels else {})


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**SMALL, intermediate_size=128)), text(labels=True)


def gpt2():
    config = transformers.GPT2Config(**SMALL, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config), text(labels=True)


def llama():
    config = transformers.LlamaConfig(**SMALL, intermediate_size=128, num_key_value_heads=2)
    return transformers.LlamaForCausalLM(config), text(left_padded=True, labels=True)


def t5():
    config = transformers.T5Config(vocab_size=100, d_model=32, d_kv=8, d_ff=64, num_layers=1, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config), text(labels=True)


def mixtral():
    config = transformers.MixtralConfig(**SMALL, intermediate_size=64, num_key_value_heads=2, num_local_experts=2)
    return transformers.MixtralForCausalLM(config), text(labels=True)


def encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2)
    return model, {
        "src": torch.randn(3, 7, 32),
        "src_key_padding_mask": torch.arange(7) >= torch.tensor([[7], [4], [2]]),
    }


def convolutional():
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 32, 3, groups=32), nn.GroupNorm(4, 32), nn.GELU(), nn.Dropout2d(0.1)),
        *(nn.ConvTranspose2d(32, 64, 2, 2), nn.InstanceNorm2d(64), nn.Upsample(scale_factor=2, mode="bilinear")),
        *(nn.Conv2d(64, 64, 3), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(256, 5), nn.LogSigmoid()),
    )
    return model, {"input": torch.randn(4, 3, 16, 16)}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.bag = nn.Embedding(100, 16), nn.EmbeddingBag(100, 16)
        self.lstm, self.cell = nn.LSTM(16, 16, 2, batch_first=True, dropout=0.1), nn.GRUCell(16, 16)

    def forward(self, ids):
        packed = nn.utils.rnn.pack_padded_sequence(self.words(ids), [5, 12, 9], batch_first=True, enforce_sorted=False)
        steps, _ = nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0])
        state = checkpoint(self.cell, steps[0], self.bag(ids), use_reentrant=False)
        return state, F.ctc_loss(steps.log_softmax(-1), ids[:, :2] % 15 + 1, [5, 12, 9], [2, 2, 2])


def recurrent():
    return Recurrent(), {"ids": text()["input_ids"]}


MODELS = [bert, gpt2, llama, t5, encoder, convolutional, recurrent]
