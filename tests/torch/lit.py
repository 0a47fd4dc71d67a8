"""A Lightning script that knows nothing of ckptstore."""

import sys

import lightning.pytorch as pl
import torch
from torch import nn

from tests.torch.helpers import loader, net

QUIET = {
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "accelerator": "cpu",
}


class Steps:
    def build(self):
        self.net = net()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, index):
        logits = self(batch[0])
        self.log("val_loss", nn.functional.cross_entropy(logits, batch[1]), sync_dist=True)
        self.log("hits", (logits.argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def on_train_epoch_end(self):
        self.log("late", float(self.current_epoch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Lit(Steps, pl.LightningModule):
    def __init__(self, rate=0.4, sizes=(1, 2), balance=None, activation=None):
        super().__init__()
        self.save_hyperparameters()
        self.build()


if __name__ == "__main__":
    trainer = pl.Trainer(
        max_epochs=3, devices=2, strategy=sys.argv[1], enable_checkpointing=False, **QUIET
    )
    trainer.fit(Lit(), loader(32), loader(16, seed=1))
