"""transformers' Trainer, which wraps the model itself when it sees several GPUs."""

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

set_seed(0)
config = BertConfig(vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
rows = [
    {
        "input_ids": torch.randint(1, 50, (8,)),
        "attention_mask": (torch.arange(8) < 4 + row % 5).long(),
        "labels": row % 2,
    }
    for row in range(30)
]


def make_trainer(epochs):
    arguments = TrainingArguments(
        "out",
        num_train_epochs=epochs,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
        report_to=[],
        disable_tqdm=True,
    )
    return Trainer(
        BertForSequenceClassification(config),
        arguments,
        train_dataset=rows,
        eval_dataset=rows[:12],
        compute_metrics=lambda result: {"rows": len(result.predictions)},
    )


make_trainer(1).train()
trainer = make_trainer(2)
trainer.train(resume_from_checkpoint=True)
print("gpus", trainer.args.n_gpu, "steps", trainer.state.global_step, "rows", trainer.evaluate()["eval_rows"])
trainer.save_model("final")
print("reloaded on", BertForSequenceClassification.from_pretrained("final", device_map="cuda:1").device)
