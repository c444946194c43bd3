"""transformers' Trainer on several ranks. --faulty builds the loader by hand, and so forgets to divide the data."""

import sys

import torch
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


class OwnLoader(Trainer):
    def get_train_dataloader(self):
        return DataLoader(self.train_dataset, self.args.train_batch_size, collate_fn=self.data_collator)  # culprit


def rows(count):
    tokens = torch.randint(50, (count, 12))
    labels = tokens.masked_fill(torch.arange(12) >= torch.randint(2, 13, (count, 1)), -100)
    return [{"input_ids": one, "labels": other} for one, other in zip(tokens, labels, strict=True)]


torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2))
options = {"gradient_accumulation_steps": 2, "eval_strategy": "epoch", "save_strategy": "no", "report_to": []}
arguments = TrainingArguments("out", num_train_epochs=2, disable_tqdm=True, **options)
kind = OwnLoader if "--faulty" in sys.argv else Trainer
trainer = kind(model, arguments, train_dataset=rows(61), eval_dataset=rows(19))
trainer.train()
predictions = trainer.predict(rows(5)).predictions
if trainer.is_world_process_zero():
    print(torch.distributed.get_backend(), predictions.shape)
