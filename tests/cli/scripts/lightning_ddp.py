"""Lightning's default launch, which starts the second rank with subprocess. --faulty gives both ranks all the data."""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)

    def on_train_epoch_end(self):
        assert "accuracy" in self.trainer.callback_metrics
        print(f"rank {self.global_rank} on {self.device} with {torch.distributed.get_backend()}\n", end="")


def loader(size, **options):
    return DataLoader(TensorDataset(torch.randn(size, 6), torch.randint(3, (size,))), 4, **options)


if __name__ == "__main__":
    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        accelerator="gpu",
        devices=2,
        strategy="ddp",
        sync_batchnorm=True,
        max_epochs=300 if "--long" in sys.argv else 2,
        logger=False,
        enable_progress_bar=False,
        use_distributed_sampler="--faulty" not in sys.argv,
    )
    trainer.fit(Classifier(), loader(32, shuffle=True), loader(16))
