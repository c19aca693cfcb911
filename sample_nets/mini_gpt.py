"""A small GPT that predicts the next byte of Python's documentation, or of your own text. It returns its own loss."""

from torch import Tensor, nn
from torch.nn import functional

from lanework.engine import Settings, Workload
from lanework.engine.workloads.data.samples import Data
from lanework.engine.workloads.data.text import byte_vocabulary, sequence_length, text_data
from lanework.engine.workloads.workload import DetailedWorkload

VOCAB_SIZE = 260
WIDTH = 64
HEADS = 4
DEPTH = 2
DEFAULT_LENGTH = 64
MAX_LENGTH = 512


class DecoderBlock(nn.Module):
    """Causal self-attention and an MLP, each with a LayerNorm before it and a residual connection."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, features: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(features)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        features = features + self.out(attended.transpose(1, 2).flatten(2))
        return features + self.mlp(features)


class MiniGpt(nn.Module):
    """A decoder-only transformer over bytes."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCAB_SIZE, WIDTH)
        self.positions = nn.Embedding(MAX_LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(DecoderBlock() for _ in range(DEPTH)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB_SIZE))

    def forward(self, tokens: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        """Return the next-token loss. Padding comes last and its labels are ignored, so attention needs no `mask`."""
        logits = self.head(self.blocks(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]))
        return functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def read_text(settings: Settings) -> Data:
    return text_data(
        settings, "causal", byte_vocabulary(VOCAB_SIZE), sequence_length(settings, DEFAULT_LENGTH, MAX_LENGTH)
    )


def mini_gpt() -> Workload:
    """Return the model with text data. For your own, use `Workload(MiniGpt(), data=(tokens, mask, labels))`."""
    return DetailedWorkload(MiniGpt(), read_data=read_text)
