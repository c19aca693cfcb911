"""Networks of kinds that the model libraries lack, each with random data. The zoo uses some of them too."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from lanework.engine.workloads.workload import Workload

_SAMPLES = 64
CLASSES = 10
_VOCABULARY = 8000


def mlp(*widths: int, between: Callable[[int], nn.Module] = lambda width: nn.ReLU()) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), between(outputs)]
    return nn.Sequential(*layers[:-1])


def _normalized_with_dropout(width: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm1d(width), nn.GELU(), nn.Dropout(0.1))


class MlpTowers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.towers = nn.ModuleList(mlp(100, width, width, 32) for width in (64, 128, 256, 512))
        self.head = nn.Linear(4 * 32, CLASSES)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(torch.cat([tower(features).tanh() for tower in self.towers], 1))


class VariationalAutoencoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = mlp(784, 400, 400)
        self.mean = nn.Linear(400, 20)
        self.log_variance = nn.Linear(400, 20)
        self.decoder = mlp(20, 400, 400, 784)

    def forward(self, pixels: Tensor) -> Tensor:
        hidden = self.encoder(pixels).relu()
        mean, log_variance = self.mean(hidden), self.log_variance(hidden)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).mean() / 2
        return functional.binary_cross_entropy_with_logits(self.decoder(code), pixels) + divergence


class RecurrentTagger(nn.Module):
    """Gives each token a class."""

    def __init__(self, recurrent: nn.RNNBase, classes: int, vocabulary: int = _VOCABULARY) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, recurrent.input_size)
        self.recurrent = recurrent
        self.head = nn.Linear(recurrent.hidden_size * (2 if recurrent.bidirectional else 1), classes)

    def forward(self, tokens: Tensor) -> Tensor:
        states, _ = self.recurrent(self.embedding(tokens))
        return self.head(states)


class UnrolledCell(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(32, 128)
        self.head = nn.Linear(128, CLASSES)

    def forward(self, sequence: Tensor) -> Tensor:
        state = self.cell(sequence[:, 0])
        for features in sequence[:, 1:].unbind(1):
            state = self.cell(features, state)
        return self.head(state[0])


class TextCnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_VOCABULARY, 300)
        self.convolutions = nn.ModuleList(nn.Conv1d(300, 100, width) for width in (3, 4, 5))
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(300, CLASSES))

    def forward(self, tokens: Tensor) -> Tensor:
        embedded = self.embedding(tokens).mT
        return self.head(torch.cat([layer(embedded).relu().max(2).values for layer in self.convolutions], 1))


class Translator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_VOCABULARY, 512)
        self.transformer = nn.Transformer(num_encoder_layers=2, num_decoder_layers=2, batch_first=True)
        self.head = nn.Linear(512, _VOCABULARY)

    def forward(self, source: Tensor, prefix: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(prefix.shape[1], device=prefix.device)
        states = self.transformer(self.embedding(source), self.embedding(prefix), tgt_mask=mask, tgt_is_causal=True)
        return self.head(states)


class LargeUnet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (64, 128, 256, 512)) -> None:
        super().__init__()
        self.down = nn.ModuleList(self._block(inputs, outputs) for inputs, outputs in pairwise((3, *widths)))
        self.up = nn.ModuleList(self._block(coarse + fine, fine) for coarse, fine in pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], CLASSES, 1)

    @staticmethod
    def _block(inputs: int, outputs: int) -> nn.Module:
        layers: list[nn.Module] = []
        for channels in (inputs, outputs):
            layers += [nn.Conv2d(channels, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU()]
        return nn.Sequential(*layers)

    def forward(self, images: Tensor) -> Tensor:
        skips = [self.down[0](images)]
        for block in self.down[1:]:
            skips.append(block(functional.max_pool2d(skips[-1], 2)))
        features = skips.pop()
        for block in self.up:
            features = block(torch.cat([skips.pop(), functional.interpolate(features, scale_factor=2.0)], 1))
        return self.head(features)


class GatedDilatedStack(nn.Module):
    """WaveNet's residual layers, as a classifier."""

    def __init__(self, width: int = 64, depth: int = 6) -> None:
        super().__init__()
        self.stem = nn.Conv1d(1, width, 7, stride=2)
        self.dilated = nn.ModuleList(nn.Conv1d(width, 2 * width, 3, dilation=2**n, padding=2**n) for n in range(depth))
        self.mixers = nn.ModuleList(nn.Conv1d(width, width, 1) for _ in self.dilated)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, samples: Tensor) -> Tensor:
        features = self.stem(samples)
        for dilated, mixer in zip(self.dilated, self.mixers, strict=True):
            signal, gate = dilated(features).chunk(2, 1)
            features = features + mixer(signal.tanh() * gate.sigmoid())
        return self.head(features.mean(2))


class MessagePassing(nn.Module):
    """A graph network that gathers and scatters along a fixed list of edges."""

    edges: Tensor

    def __init__(self, nodes: int, width: int = 96, depth: int = 3) -> None:
        super().__init__()
        self.register_buffer("edges", torch.randint(nodes, (2, 6 * nodes)))
        self.stem = nn.Linear(16, width)
        self.messages = nn.ModuleList(mlp(2 * width, width, width) for _ in range(depth))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, CLASSES))

    def forward(self, features: Tensor) -> Tensor:
        sources, targets = self.edges
        states = self.stem(features)
        for message in self.messages:
            pairs = torch.cat([states[:, sources], states.index_select(1, targets)], 2)
            states = states.index_add(1, targets, message(pairs))
        return self.head(states.mean(1))


class DotProductRecommender(nn.Module):
    """DLRM: embedding tables and an MLP, whose outputs are multiplied in pairs."""

    def __init__(self, tables: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(_VOCABULARY, 32) for _ in range(tables))
        self.bottom = mlp(13, 256, 32)
        self.top = mlp((tables + 1) ** 2, 512, 128, CLASSES)

    def forward(self, dense: Tensor, categories: Tensor) -> Tensor:
        embedded = [table(column) for table, column in zip(self.tables, categories.unbind(1), strict=True)]
        rows = torch.stack([self.bottom(dense).float(), *embedded], 1)
        return self.top((rows @ rows.mT).flatten(1))


def _point_net() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((3, 64, 128, 1024)):
        layers += [nn.Conv1d(inputs, outputs, 1), nn.BatchNorm1d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveMaxPool1d(1), nn.Flatten(), mlp(1024, 512, 256, CLASSES))


def _convolutional_autoencoder() -> Workload:
    widths = (3, 64, 128, 256, 512)
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Conv2d(inputs, outputs, 4, 2, 1), nn.InstanceNorm2d(outputs, affine=True), nn.LeakyReLU(0.2)]
    for inputs, outputs in pairwise(widths[::-1]):
        layers += [nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    images = _values(3, 64, 64)
    return Workload(nn.Sequential(*layers), loss=functional.mse_loss, data=(images, images))


def _values(*shape: int) -> Tensor:
    return torch.rand(_SAMPLES, *shape)


def _integers(limit: int, *shape: int) -> Tensor:
    return torch.randint(limit, (_SAMPLES, *shape))


def _classifier(model: nn.Module, *inputs: Tensor) -> Workload:
    return Workload(model, data=(*inputs, _integers(CLASSES)))


def _tagger(recurrent: nn.RNNBase, classes: int, length: int) -> Workload:
    data = _integers(_VOCABULARY, length), _integers(classes, length)
    return Workload(RecurrentTagger(recurrent, classes), data=data)


OWN_NETWORKS: dict[str, Callable[[], Workload]] = {
    "own:tiny-mlp": lambda: _classifier(mlp(64, 128, 64, CLASSES), _values(64)),
    "own:wide-mlp": lambda: _classifier(mlp(784, 2048, 2048, 1024, CLASSES), _values(784)),
    "own:tabular-mlp": lambda: _classifier(
        mlp(54, 300, 300, 300, 150, CLASSES, between=_normalized_with_dropout), _values(54)
    ),
    "own:mlp-towers": lambda: _classifier(MlpTowers(), _values(100)),
    "own:vae": lambda: Workload(VariationalAutoencoder(), data=_values(784)),
    "own:gru-tagger": lambda: _tagger(nn.GRU(128, 256, 2, batch_first=True, bidirectional=True), CLASSES, length=40),
    "own:lstm-language-model": lambda: _tagger(nn.LSTM(650, 650, 2, batch_first=True), _VOCABULARY, length=35),
    "own:unrolled-cell": lambda: _classifier(UnrolledCell(), _values(12, 32)),
    "own:text-cnn": lambda: _classifier(TextCnn(), _integers(_VOCABULARY, 60)),
    "own:translator": lambda: Workload(Translator(), data=tuple(_integers(_VOCABULARY, 48) for _ in range(3))),
    "own:large-unet": lambda: Workload(LargeUnet(), data=(_values(3, 128, 128), _integers(CLASSES, 128, 128))),
    "own:wavenet": lambda: _classifier(GatedDilatedStack(), _values(1, 4000)),
    "own:conv-autoencoder": _convolutional_autoencoder,
    "own:message-passing": lambda: _classifier(MessagePassing(nodes=100), _values(100, 16)),
    "own:point-net": lambda: _classifier(_point_net(), _values(3, 512)),
    "own:recommender": lambda: _classifier(DotProductRecommender(tables=12), _values(13), _integers(_VOCABULARY, 12)),
}
