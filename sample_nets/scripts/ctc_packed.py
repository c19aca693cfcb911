"""Speech recognition: a bidirectional LSTM over packed utterances of varying length, with the CTC loss."""

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from lanework.sample_nets.scripts.harness import Harness, print_digest

MEL_BANDS = 40
CHARACTERS = 29  # The first is CTC's blank.


class AcousticModel(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(MEL_BANDS, hidden, num_layers=2, bidirectional=True)
        self.classifier = nn.Linear(2 * hidden, CHARACTERS)

    def forward(self, spectrograms: Tensor, frame_counts: Tensor) -> Tensor:
        packed, _ = self.lstm(rnn.pack_padded_sequence(spectrograms, frame_counts, enforce_sorted=False))
        features, _ = rnn.pad_packed_sequence(packed, total_length=len(spectrograms))
        return torch.log_softmax(self.classifier(features), dim=-1)


def main() -> None:
    harness = Harness(warm_up_steps=60, block_steps=4)
    hidden, batch, max_frames, max_characters = (320, 32, 200, 30) if harness.big else (8, 3, 16, 4)
    model = harness.compiled(AcousticModel(hidden).to(harness.device))
    criterion = nn.CTCLoss()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in harness.steps():
        spectrograms = torch.randn(max_frames, batch, MEL_BANDS).to(harness.device)
        frame_counts = torch.randint(max_frames // 2, max_frames + 1, (batch,))
        transcripts = torch.randint(1, CHARACTERS, (batch, max_characters)).to(harness.device)
        character_counts = torch.randint(2, max_characters + 1, (batch,))
        optimizer.zero_grad()
        criterion(model(spectrograms, frame_counts), transcripts, frame_counts, character_counts).backward()
        optimizer.step()
    print_digest(model.parameters())


if __name__ == "__main__":
    main()
