"""State-space and recurrent networks.

Mamba is written out here because, without its compiled extension, transformers' version loops over the time steps.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...own_networks import RecurrentTagger
from .task import TINY_VOCABULARY, Task, random_tokens, token_loss


def linear_scan(decays: Tensor, inputs: Tensor) -> Tensor:
    """Return the states h[t] = decays[t] * h[t - 1] + inputs[t] along dimension 1, whose size is a power of two.

    Merging each pair of steps gives a scan of half the length, whose states are those of the odd steps.
    """
    if inputs.shape[1] == 1:
        return inputs
    even_decays, odd_decays = decays.unflatten(1, (-1, 2)).unbind(2)
    even_inputs, odd_inputs = inputs.unflatten(1, (-1, 2)).unbind(2)
    odd_states = linear_scan(even_decays * odd_decays, odd_decays * even_inputs + odd_inputs)
    earlier_states = torch.cat([torch.zeros_like(odd_states[:, :1]), odd_states[:, :-1]], 1)
    return torch.stack([even_decays * earlier_states + even_inputs, odd_states], 2).flatten(1, 2)


class MambaBlock(nn.Module):
    def __init__(self, width: int, states: int) -> None:
        super().__init__()
        inner, rank = 2 * width, math.ceil(width / 16)
        self.selection_sizes = (rank, states, states)
        self.norm = nn.RMSNorm(width)
        self.expand = nn.Linear(width, 2 * inner, bias=False)
        self.convolution = nn.Conv1d(inner, inner, 4, padding=3, groups=inner)
        self.selection = nn.Linear(inner, sum(self.selection_sizes), bias=False)
        self.step_size = nn.Linear(rank, inner)
        self.log_rates = nn.Parameter(torch.arange(1.0, states + 1).log().repeat(inner, 1))
        self.passthrough = nn.Parameter(torch.ones(inner))
        self.contract = nn.Linear(inner, width, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        signal, gate = self.expand(self.norm(tokens)).chunk(2, -1)
        signal = functional.silu(self.convolution(signal.mT)[..., : tokens.shape[1]].mT)
        low_rank, write, read = self.selection(signal).split(self.selection_sizes, -1)
        step_size = functional.softplus(self.step_size(low_rank).float())
        decays = (-step_size.unsqueeze(3) * self.log_rates.exp()).exp()
        states = linear_scan(decays, (step_size * signal).unsqueeze(3) * write.unsqueeze(2))
        output = (states * read.unsqueeze(2)).sum(3) + self.passthrough * signal
        return tokens + self.contract(output * functional.silu(gate))


class DiagonalStateSpaceBlock(nn.Module):
    """S4D: each channel is convolved, through the FFT, with a sum of damped oscillations as long as the sequence."""

    def __init__(self, width: int, modes: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.log_step = nn.Parameter(torch.empty(width, 1).uniform_(math.log(1e-3), math.log(1e-1)))
        self.log_damping = nn.Parameter(torch.full((width, modes), math.log(0.5)))
        self.frequencies = nn.Parameter(math.pi * torch.arange(modes).repeat(width, 1))
        self.amplitudes = nn.Parameter(torch.randn(width, modes, 2))
        self.passthrough = nn.Parameter(torch.randn(width))
        self.mixer = nn.Sequential(nn.GELU(), nn.Linear(width, 2 * width), nn.GLU())

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        signal = self.norm(tokens).float()
        poles = torch.complex(-self.log_damping.exp(), self.frequencies)
        exponents = poles * self.log_step.exp()
        weights = torch.view_as_complex(self.amplitudes) * (exponents.exp() - 1) / poles
        oscillations = (exponents.unsqueeze(2) * torch.arange(length, device=tokens.device)).exp()
        kernel = 2 * (weights.unsqueeze(2) * oscillations).sum(1).real
        spectrum = torch.fft.rfft(signal.mT, 2 * length) * torch.fft.rfft(kernel, 2 * length)
        convolved = torch.fft.irfft(spectrum, 2 * length)[..., :length].mT
        return tokens + self.mixer(convolved + self.passthrough * signal)


class GruTranslator(nn.Module):
    """A bidirectional encoder, and a teacher-forced decoder with dot-product attention over the encoder's states."""

    def __init__(self, vocabulary: int, width: int, layers: int) -> None:
        super().__init__()
        self.source_embedding = nn.Embedding(vocabulary, width)
        self.target_embedding = nn.Embedding(vocabulary, width)
        self.encoder = nn.GRU(width, width // 2, layers, batch_first=True, bidirectional=True)
        self.decoder = nn.GRU(width, width, layers, batch_first=True)
        self.head = nn.Sequential(nn.Linear(2 * width, width), nn.Tanh(), nn.Dropout(0.1), nn.Linear(width, vocabulary))

    def forward(self, source: Tensor, prefix: Tensor) -> Tensor:
        memory, last_states = self.encoder(self.source_embedding(source))
        first_states = torch.cat([last_states[0::2], last_states[1::2]], 2)  # The two directions of each layer.
        states, _ = self.decoder(self.target_embedding(prefix), first_states)
        context = (states @ memory.mT).softmax(2) @ memory
        return self.head(torch.cat([states, context], 2))


def mamba(batch: int, tiny: bool) -> Task:
    vocabulary, width, depth, states, length = (TINY_VOCABULARY, 8, 1, 2, 4) if tiny else (32_000, 512, 6, 16, 256)
    blocks = [MambaBlock(width, states) for _ in range(depth)]
    head = nn.Linear(width, vocabulary, bias=False)
    model = nn.Sequential(nn.Embedding(vocabulary, width), *blocks, nn.RMSNorm(width), head)
    return Task(model, random_tokens(vocabulary, batch, length, length), token_loss)


def s4(batch: int, tiny: bool) -> Task:
    """A byte-level language model."""
    vocabulary, width, depth, modes, length = (TINY_VOCABULARY, 8, 1, 2, 8) if tiny else (256, 256, 6, 32, 1024)
    blocks = [DiagonalStateSpaceBlock(width, modes) for _ in range(depth)]
    model = nn.Sequential(nn.Embedding(vocabulary, width), *blocks, nn.Linear(width, vocabulary))
    return Task(model, random_tokens(vocabulary, batch, length, length), token_loss)


def lstm_language_model(batch: int, tiny: bool) -> Task:
    vocabulary, width, layers, length = (TINY_VOCABULARY, 8, 1, 1) if tiny else (10_000, 1024, 2, 70)
    model = RecurrentTagger(nn.LSTM(width, width, layers, batch_first=True), classes=vocabulary, vocabulary=vocabulary)
    return Task(model, random_tokens(vocabulary, batch, length, length), token_loss)


def gru_translator(batch: int, tiny: bool) -> Task:
    vocabulary, width, layers, length = (TINY_VOCABULARY, 8, 1, 2) if tiny else (16_000, 512, 2, 50)
    tokens = random_tokens(vocabulary, batch, length, length, length)
    return Task(GruTranslator(vocabulary, width, layers), tokens, token_loss)
