"""A GPT with tied embeddings, gradient accumulation, clipping, a learning rate set by hand, and periodic evaluation."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from lanework.sample_nets.scripts.harness import Harness, print_digest

MICRO_BATCHES = 2
EVALUATION_INTERVAL = 20


class CausalBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_input = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_output = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0.1)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        batch, length, width = hidden.shape
        query, key, value = (
            part.view(batch, length, self.heads, -1).transpose(1, 2)
            for part in self.attention_input(hidden).split(width, dim=2)
        )
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.attention_output(attended.transpose(1, 2).reshape(hidden.shape))
        return hidden + self.feed_forward(hidden)


class TiedGpt(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(vocabulary, width)
        self.position_embedding = nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(CausalBlock(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, vocabulary, bias=False)
        self.token_embedding.weight = self.output.weight

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        positions = torch.arange(tokens.size(1), device=tokens.device)
        hidden = self.blocks(self.token_embedding(tokens) + self.position_embedding(positions))
        return functional.cross_entropy(self.output(self.norm(hidden)).flatten(0, 1), targets.flatten())


def main() -> None:
    harness = Harness(warm_up_steps=60, block_steps=EVALUATION_INTERVAL)
    vocabulary, length, width, depth, heads, batch = (8192, 256, 384, 6, 6, 32) if harness.big else (64, 8, 16, 2, 2, 4)
    windows = torch.randint(vocabulary, (50_000,)).unfold(0, length + 1, 1)

    def next_batch() -> tuple[Tensor, Tensor]:
        rows = windows[torch.randint(len(windows), (batch,))]
        return rows[:, :-1].contiguous().to(harness.device), rows[:, 1:].contiguous().to(harness.device)

    model = harness.compiled(TiedGpt(vocabulary, length, width, depth, heads).to(harness.device))
    matrices = {"params": [weight for weight in model.parameters() if weight.dim() > 1], "weight_decay": 0.1}
    vectors = {"params": [weight for weight in model.parameters() if weight.dim() == 1], "weight_decay": 0.0}
    optimizer = torch.optim.AdamW([matrices, vectors], betas=(0.9, 0.95), fused=harness.on_gpu)
    inputs = next_batch()
    for step in harness.steps():
        for group in optimizer.param_groups:
            group["lr"] = 5e-4 * min((step + 1) / 5, 1) * (1 + math.cos(math.pi * step / harness.max_steps))
        if step % EVALUATION_INTERVAL == 0:
            with torch.no_grad(), harness.autocast():
                print(f"step {step}: validation loss {model.eval()(*next_batch()).item():.4f}")
            model.train()
        for _ in range(MICRO_BATCHES):
            with harness.autocast():
                loss = model(*inputs) / MICRO_BATCHES
            inputs = next_batch()  # While the GPU works on the forward pass.
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    print_digest(model.parameters())


if __name__ == "__main__":
    main()
