"""Speech networks. LayerDrop's rate is 0 in all of them, since no CUDA graph can skip layers at random."""

import torch
from torch import Tensor, nn

from ... import own_networks
from .language import encoder_decoder_sizes
from .task import TINY_VOCABULARY, Logits, Task, random_tokens, token_loss

_KEYWORDS = 12
_SAMPLE_RATE = 16_000


class FrameClassifier(nn.Module):
    def __init__(self, encoder: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = nn.Linear(width, classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(self.encoder(features).last_hidden_state)


def whisper(batch: int, tiny: bool) -> Task:
    """Whisper's smallest size, on 30 s of audio."""
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    sizes: dict[str, int] = {}
    vocabulary, length = 32_000, 64
    if tiny:
        vocabulary, length = TINY_VOCABULARY, 4
        sizes = encoder_decoder_sizes(width=16, layers=1, heads=2)
        sizes |= {"vocab_size": vocabulary, "num_mel_bins": 8, "max_source_positions": 8, "max_target_positions": 4}
        sizes |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    config = WhisperConfig(use_cache=False, **sizes)
    features = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
    model = Logits(WhisperForConditionalGeneration(config), "input_features", "decoder_input_ids")
    return Task(model, (features, *random_tokens(vocabulary, batch, length, length)), token_loss)


def wav2vec2_base(batch: int, tiny: bool) -> Task:
    """Fine-tuning to classify 5 s of audio: the feature encoder is frozen, and there is no SpecAugment."""
    from transformers import Wav2Vec2Config, Wav2Vec2ForSequenceClassification

    tiny_sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
        "conv_dim": (8, 8),
        "conv_stride": (5, 2),
        "conv_kernel": (10, 3),
        "num_conv_pos_embeddings": 4,
        "num_conv_pos_embedding_groups": 2,
        "classifier_proj_size": 8,
    }
    config = Wav2Vec2Config(num_labels=_KEYWORDS, layerdrop=0.0, mask_time_prob=0.0, **tiny_sizes if tiny else {})
    model = Wav2Vec2ForSequenceClassification(config)
    model.freeze_feature_encoder()
    samples = torch.randn(batch, 90 if tiny else 5 * _SAMPLE_RATE)
    return Task(Logits(model, "input_values"), (samples, torch.randint(_KEYWORDS, (batch,))))


def conformer(batch: int, tiny: bool) -> Task:
    """A Conformer encoder with Conformer-M's layers, which classifies each frame of 10 s of audio."""
    from transformers import ParakeetEncoder, ParakeetEncoderConfig

    width, layers, mel_bins, frames, classes = (16, 1, 8, 32, 8) if tiny else (256, 16, 80, 1000, 1024)
    config = ParakeetEncoderConfig(
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=2 if tiny else 4,
        intermediate_size=4 * width,
        conv_kernel_size=3 if tiny else 31,
        subsampling_factor=4,
        subsampling_conv_channels=width,
        num_mel_bins=mel_bins,
        layerdrop=0.0,
    )
    data = torch.randn(batch, frames, mel_bins), *random_tokens(classes, batch, frames // config.subsampling_factor)
    return Task(FrameClassifier(ParakeetEncoder(config), width, classes), data, token_loss)


def wavenet(batch: int, tiny: bool) -> Task:
    width, depth, samples = (8, 1, 37) if tiny else (128, 10, _SAMPLE_RATE)
    data = torch.randn(batch, 1, samples), torch.randint(own_networks.CLASSES, (batch,))
    return Task(own_networks.GatedDilatedStack(width, depth), data)
