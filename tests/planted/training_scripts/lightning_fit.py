"""Lightning with accumulation and clipping, on rows of one length. With the variant `ddp`, it starts a second rank."""

import lightning
import torch
import torch.nn.functional as F
from plain import STEPS, LanguageModel, options, padded_rows
from torch.utils.data import DataLoader, TensorDataset


class Learner(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = LanguageModel()

    def training_step(self, batch, batch_idx):
        tokens, labels = batch
        loss = F.cross_entropy(self.model(tokens).flatten(0, 1), labels.flatten())
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-3)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


settings = options()
lightning.seed_everything(0)
data = TensorDataset(*padded_rows(72, shortest=24))
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2 if settings.variant == "ddp" else 1,
    strategy=settings.variant or "auto",
    precision="bf16-mixed" if settings.dtype == torch.bfloat16 else "32-true",
    accumulate_grad_batches=3,
    gradient_clip_val=1.0,
    max_steps=STEPS,
    logger=False,
)
trainer.fit(Learner(), DataLoader(data, 2, shuffle=True))
