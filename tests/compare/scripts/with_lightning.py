import sys

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Dropout(0.2), nn.Linear(8, 3))

    def training_step(self, batch):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("held_out", F.cross_entropy(self.net(batch[0]), batch[1]), sync_dist="bug" not in sys.argv)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


torch.manual_seed(0)
x = torch.randn(72, 6) * 3
y = (x @ torch.randn(6, 3)).argmax(1)
stage = next((int(word[-1]) for word in sys.argv if word.startswith("zero")), None)  # of DeepSpeed
trainer = lightning.Trainer(
    strategy=lightning.pytorch.strategies.DeepSpeedStrategy(stage=stage, reduce_bucket_size=512) if stage else "auto",
    devices=2,
    max_epochs=2,
    accumulate_grad_batches=2,
    gradient_clip_val=1.0,
    precision="bf16-mixed" if "bfloat16" in sys.argv else "32-true",
    logger=lightning.pytorch.loggers.CSVLogger("logs"),
    enable_progress_bar=False,
)
train, held = TensorDataset(x[:48], y[:48]), TensorDataset(x[48:], y[48:])
trainer.fit(Classifier(), DataLoader(train, 4, shuffle=True), DataLoader(held, 4))
