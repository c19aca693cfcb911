"""A small GPT that predicts the next byte of Python's documentation, or of a .txt file. It returns its own loss."""

from torch import Tensor, nn
from torch.nn import functional

from lanework.engine import Settings, Workload
from lanework.engine.workloads.data.samples import Data
from lanework.engine.workloads.data.text import byte_vocabulary, sequence_length, text_data
from lanework.engine.workloads.workload import DetailedWorkload

TOKENS, WIDTH, HEADS, DEPTH = 260, 64, 4, 2
USUAL_LENGTH, MOST_LENGTH = 64, 512


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, features: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(features)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        features = features + self.out(attended.transpose(1, 2).flatten(2))
        return features + self.mlp(features)


class MiniGpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(TOKENS, WIDTH), nn.Embedding(MOST_LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, TOKENS))

    def forward(self, tokens: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        """Padding comes last and its labels are ignored, so causal attention needs no mask."""
        scores = self.head(self.blocks(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]))
        return functional.cross_entropy(scores[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def text(settings: Settings) -> Data:
    return text_data(settings, "causal", byte_vocabulary(TOKENS), sequence_length(settings, USUAL_LENGTH, MOST_LENGTH))


def mini_gpt() -> Workload:
    """With tokens of your own, this is `Workload(MiniGpt(), data=(tokens, mask, labels))`."""
    return DetailedWorkload(MiniGpt(), read_data=text)
