import pytorch_lightning as pl
import torch

from mixfeed.lightning import JobDataModule


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        return self.weight * batch["input_ids"].sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


pl.Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(Model(), JobDataModule("job"))
