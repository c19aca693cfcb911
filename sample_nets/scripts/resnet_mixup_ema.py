"""Image classification with timm's recipe: Mixup and CutMix, stochastic depth, a cosine schedule and an EMA."""

import timm
import timm.data
import timm.optim
import timm.scheduler
import timm.utils
import torch
from torch.nn import functional

from lanework.sample_nets.scripts.harness import Harness, print_digest


def main() -> None:
    harness = Harness(warm_up_steps=40, block_steps=5)
    architecture, side, batch, classes = ("resnet50", 224, 64, 1000) if harness.big else ("test_resnet", 32, 4, 10)
    network = timm.create_model(architecture, num_classes=classes, drop_path_rate=0.1)
    network.to(device=harness.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    average = timm.utils.ModelEmaV3(network, decay=0.99, use_warmup=True)
    model = harness.compiled(network)
    optimizer = timm.optim.create_optimizer_v2(network, "sgd", lr=0.05, weight_decay=1e-4)
    schedule = timm.scheduler.CosineLRScheduler(optimizer, harness.max_steps, warmup_t=3, t_in_epochs=False)
    mixup = timm.data.Mixup(mixup_alpha=0.2, cutmix_alpha=1.0, num_classes=classes)
    with torch.device(harness.device):
        batches = [(torch.randn(batch, 3, side, side), torch.randint(classes, (batch,))) for _ in range(4)]
    for step in harness.steps():
        images, labels = batches[step % len(batches)]
        images, soft_labels = mixup(images.clone(), labels)
        optimizer.zero_grad()
        with harness.autocast():
            loss = functional.cross_entropy(model(images.contiguous(memory_format=torch.channels_last)), soft_labels)
        loss.backward()
        optimizer.step()
        schedule.step_update(step + 1)
        average.update(network, step=step)
    print_digest([*network.parameters(), *average.parameters()])


if __name__ == "__main__":
    main()
