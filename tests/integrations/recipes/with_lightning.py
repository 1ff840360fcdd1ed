import lightning
import torch
from job import digest, loss_of, make_data, make_model, report
from lightning.pytorch.strategies import DDPStrategy


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model()

    def training_step(self, batch):
        loss = loss_of(self.model, batch)
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


strategy = DDPStrategy(process_group_backend="commbackend")
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=2)

module = Module()
before = digest(module)
trainer.fit(module, torch.utils.data.DataLoader(make_data(), batch_size=4))
report("lightning", before, [digest(module), trainer.callback_metrics["loss"].item()])
