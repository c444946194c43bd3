import sys

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments


def collate(samples):
    ids = pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": torch.tensor([one["labels"] for one in samples])}


class SummingTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **unused):
        outputs = model(**inputs)
        return (outputs.loss, outputs) if return_outputs else outputs.loss * len(inputs["labels"])


torch.manual_seed(0)
data = [{"input_ids": torch.randint(1, 30, (3 + at % 5,)), "labels": at % 2} for at in range(45)]
config = BertConfig(vocab_size=30, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
stage = next((int(word[-1]) for word in sys.argv if word.startswith("zero")), None)  # of DeepSpeed
zero = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": stage, "reduce_bucket_size": 512, "allgather_bucket_size": 512},
}
arguments = TrainingArguments(
    "out",
    num_train_epochs=2,
    per_device_train_batch_size=4,
    per_device_eval_batch_size=4,
    learning_rate=0.01,
    max_grad_norm=10.0,
    eval_strategy="epoch",
    logging_steps=2,
    bf16="bfloat16" in sys.argv,
    average_tokens_across_devices=False,  # or else the loss of a model that takes **kwargs is multiplied by N
    report_to="none",
    disable_tqdm=True,
    deepspeed=stage and zero,
)
(SummingTrainer if "bug" in sys.argv else Trainer)(
    BertForSequenceClassification(config),
    arguments,
    collate,
    data[:32],
    data[32:],
    compute_metrics=lambda result: {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()},
).train()
