"""The training loops of the setup-memory suite, written as a user would write them, and their peak memory."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import torch
from torch import Tensor, nn
from torch.nn import functional

from lanework.engine.workloads.hf_configs import CONFIGS

from .zoo.networks.language import QWEN3_SMALL

_LORA_RANK = 16
_SAMPLING_INTERVAL_S = 0.002
_LANGUAGE_MODELS = {
    "llama-small": CONFIGS["llama-small"],
    "llama-1b": {
        "model_type": "llama",
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 22,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
    },
    "qwen-lora": QWEN3_SMALL,
}


@dataclass(frozen=True)
class AdamWLoop:
    step: Callable[[Tensor, Tensor], Tensor]
    optimizer: torch.optim.Optimizer
    batch: tuple[Tensor, Tensor]


@dataclass
class MemoryPeaks:
    allocated_bytes: int = 0
    reserved_bytes: int | None = None


class _LoraLinear(nn.Module):
    def __init__(self, frozen: nn.Linear) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, _LORA_RANK, bias=False)
        self.up = nn.Linear(_LORA_RANK, frozen.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.frozen(x) + 0.5 * self.up(self.down(x.float())).to(x.dtype)
        return output


def build_loop(network: str, device: torch.device) -> AdamWLoop:
    """Return a network's step, with random weights and a random batch. On a GPU it runs under bf16 autocast."""
    torch.manual_seed(0)
    with device:
        model, batch = _build_network(network)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-4)

    def step(inputs: Tensor, targets: Tensor) -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            output = model(inputs)
            logits = output if isinstance(output, Tensor) else output.logits
            loss = functional.cross_entropy(logits.flatten(0, -2).float(), targets.flatten())
        loss.backward()
        optimizer.step()
        return loss.detach()

    return AdamWLoop(step, optimizer, batch)


@contextmanager
def watching_peaks(device: torch.device) -> Iterator[MemoryPeaks]:
    """Fill in the peaks when the block ends: PyTorch's own on a GPU, and the growth of resident memory on a CPU."""
    peaks = MemoryPeaks()
    if device.type == "cuda":
        yield peaks
        peaks.allocated_bytes = torch.cuda.max_memory_allocated(device)
        peaks.reserved_bytes = torch.cuda.max_memory_reserved(device)
        return
    torch.optim.AdamW([torch.zeros(1)])  # The first optimizer imports Dynamo, which is no part of a loop's memory.
    process = psutil.Process()
    before_bytes = process.memory_info().rss
    finished = threading.Event()

    def sample() -> None:
        while not finished.wait(_SAMPLING_INTERVAL_S):
            peaks.allocated_bytes = max(peaks.allocated_bytes, process.memory_info().rss - before_bytes)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield peaks
    finally:
        finished.set()
        sampler.join()


def _build_network(network: str) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    if network == "mlp-25m":
        layers = [layer for _ in range(6) for layer in (nn.Linear(2048, 2048), nn.ReLU())]
        return nn.Sequential(*layers, nn.Linear(2048, 10)), (torch.randn(32, 2048), torch.randint(10, (32,)))

    import transformers

    if network == "bert-base":
        model = transformers.BertForSequenceClassification(transformers.BertConfig(num_labels=4))
        return model, (torch.randint(30_000, (16, 128)), torch.randint(4, (16,)))
    config = transformers.AutoConfig.for_model(**_LANGUAGE_MODELS[network], use_cache=False)
    if network == "qwen-lora":
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
        for module in list(model.model.modules()):
            for name, child in module.named_children():
                if isinstance(child, nn.Linear):
                    setattr(module, name, _LoraLinear(child))
    else:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    return model, (torch.randint(32_000, (4, 512)), torch.randint(32_000, (4, 512)))
