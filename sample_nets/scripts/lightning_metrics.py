"""Image classification under Lightning, with logging, a torchmetrics metric and a scheduler that steps every batch."""

from typing import Any

import lightning
import torch
import torchmetrics
import torchvision
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from lanework.sample_nets.scripts.harness import Harness, print_digest

CLASSES = 10
BATCHES_PER_EPOCH = 25


class LoggingClassifier(lightning.LightningModule):
    def __init__(self, backbone: nn.Module, total_steps: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.accuracy = torchmetrics.classification.MulticlassAccuracy(CLASSES, average="micro")
        self.total_steps = total_steps

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        logits = self.backbone(images)
        loss = functional.cross_entropy(logits, labels)
        self.accuracy(logits, labels)
        self.log("train/accuracy", self.accuracy, on_step=True, on_epoch=True)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.SGD(self.parameters(), momentum=0.9, weight_decay=5e-4)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.1, total_steps=self.total_steps + 1)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def main() -> None:
    harness = Harness(block_steps=BATCHES_PER_EPOCH)
    side, batch = (64, 128) if harness.big else (6, 8)
    if harness.big:
        backbone = torchvision.models.resnet18(num_classes=CLASSES)
    else:
        backbone = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, CLASSES))
    samples = BATCHES_PER_EPOCH * batch
    dataset = TensorDataset(torch.randn(samples, 3, side, side), torch.randint(CLASSES, (samples,)))

    def stop_when_done(trainer: Any, *_: object) -> None:
        trainer.should_stop = not harness.begin_step()

    trainer = lightning.Trainer(
        devices=1,
        max_steps=harness.max_steps,
        callbacks=[
            lightning.pytorch.callbacks.LambdaCallback(on_train_start=stop_when_done, on_train_batch_end=stop_when_done)
        ],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(
        LoggingClassifier(harness.compiled(backbone), harness.max_steps), DataLoader(dataset, batch, shuffle=True)
    )
    print_digest(backbone.parameters())


if __name__ == "__main__":
    main()
