"""A word-level LSTM with truncated backpropagation through time, and an update written by hand."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from lanework.sample_nets.scripts.harness import Harness, print_digest

LAYERS = 2
LEARNING_RATE = 5.0
CHUNKS_PER_EPOCH = 200


class WordLstm(nn.Module):
    def __init__(self, vocabulary: int, hidden: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, hidden)
        self.lstm = nn.LSTM(hidden, hidden, LAYERS, dropout=0.3)
        self.decoder = nn.Linear(hidden, vocabulary)

    def forward(self, words: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        outputs, state = self.lstm(self.embedding(words), state)
        return self.decoder(outputs), state


def main() -> None:
    harness = Harness()
    vocabulary, hidden, batch, length = (10_000, 650, 20, 35) if harness.big else (40, 12, 3, 6)
    model = harness.compiled(WordLstm(vocabulary, hidden).to(harness.device))
    corpus = torch.randint(vocabulary, (CHUNKS_PER_EPOCH * length + 1, batch), device=harness.device)
    output_state = torch.zeros(LAYERS, batch, hidden, device=harness.device)
    cell_state = torch.zeros_like(output_state)
    for step in harness.steps():
        chunk = corpus.narrow(0, step % CHUNKS_PER_EPOCH * length, length + 1)
        model.zero_grad()
        logits, (output_state, cell_state) = model(chunk[:-1], (output_state.detach(), cell_state.detach()))
        functional.cross_entropy(logits.flatten(0, 1), chunk[1:].flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        with torch.no_grad():
            for weight in model.parameters():
                assert weight.grad is not None
                weight.sub_(weight.grad, alpha=LEARNING_RATE)
    print_digest(model.parameters())


if __name__ == "__main__":
    main()
