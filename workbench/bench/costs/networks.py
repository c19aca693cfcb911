"""The networks that the cost model is fitted on, and those that are held out to test it."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lanework.engine.spec.settings import Settings
from lanework.engine.workloads.workload import Workload

from ...jobs.networks import load_workload
from ..own_networks import OWN_NETWORKS
from .random_layers import RANDOM_LAYERS_PREFIX, random_layers


@dataclass(frozen=True)
class BenchmarkNetwork:
    name: str
    family: str  # Cross-validation leaves out whole families.
    batch: int  # A usual batch size. The cases vary it.
    is_small: bool = False  # It is quick to measure, and so gets more cases.


def _family(family: str, batch: int, *names: str, is_small: bool = False) -> list[BenchmarkNetwork]:
    return [BenchmarkNetwork(name, family, batch, is_small) for name in names]


# These were chosen before anything was fitted. Never tune on them.
HELD_OUT = (
    # No member of these families is fitted.
    *_family("DenseNet", 32, "torchvision:densenet121"),
    *_family("ShuffleNet", 64, "torchvision:shufflenet_v2_x1_0"),
    *_family("RegNet", 32, "torchvision:regnet_y_800mf"),
    *_family("Swin", 16, "torchvision:swin_t"),
    *_family("DeepLab", 8, "torchvision:deeplabv3_resnet50"),
    *_family("HRNet", 16, "timm:hrnet_w18_small_v2"),
    *_family("MLP-Mixer", 32, "timm:mixer_s16_224"),
    *_family("T5", 16, "hf:t5-small"),
    *_family("Tree", 32, "tree-net", is_small=True),
    *_family("PathNet", 32, "pathnet", is_small=True),
    # These have relatives that are fitted.
    *_family("ResNet", 16, "torchvision:wide_resnet50_2"),
    *_family("VGG", 16, "torchvision:vgg13_bn"),
    *_family("EfficientNet", 32, "timm:tf_efficientnetv2_b0"),
    *_family("ConvNeXt", 32, "timm:convnext_nano"),
    *_family("ViT", 32, "timm:deit_small_patch16_224"),
    *_family("Inception", 16, "timm:inception_v4"),
    *_family("BERT", 16, "hf:distilbert"),
    *_family("Llama", 8, "hf:qwen2-small"),
    *_family("Recurrent", 64, "own:gru-tagger", is_small=True),
    *_family("MLP", 128, "own:vae", is_small=True),
)

FITTED = (
    *_family("ResNet", 32, "torchvision:resnet18", "torchvision:resnet50", "timm:resnet26d", "timm:seresnet18"),
    *_family("ResNeXt", 16, "torchvision:resnext50_32x4d", "timm:resnest14d", "timm:res2net50_48w_2s"),
    *_family("VGG", 16, "torchvision:vgg11", "timm:repvgg_a0"),
    *_family("AlexNet", 64, "torchvision:alexnet"),
    *_family("Inception", 32, "torchvision:googlenet", "torchvision:inception_v3"),
    *_family("SqueezeNet", 32, "torchvision:squeezenet1_0", "torchvision:squeezenet1_1"),
    *_family("MobileNet", 32, "torchvision:mobilenet_v2", "torchvision:mobilenet_v3_small", "torchvision:mnasnet0_75"),
    *_family("MobileNet", 32, "timm:mobilenetv4_conv_small", "timm:lcnet_100", "timm:ghostnet_100"),
    *_family("EfficientNet", 32, "torchvision:efficientnet_b0", "timm:efficientnet_es", "timm:mixnet_s"),
    *_family("ConvNeXt", 32, "torchvision:convnext_tiny", "timm:convnextv2_atto"),
    *_family("Xception", 8, "timm:legacy_xception"),
    *_family("Aggregation", 32, "timm:dla34", "timm:ese_vovnet19b_dw", "timm:cs3darknet_m", "timm:selecsls42b"),
    *_family("Normalizer-free", 16, "timm:nf_resnet26", "timm:resnetv2_50d_gn"),
    *_family("ViT", 16, "torchvision:vit_b_32", "timm:vit_tiny_patch16_224", "timm:vit_base_patch16_224"),
    *_family("ViT", 16, "timm:pit_ti_224", "timm:eva02_tiny_patch14_224"),
    *_family("Hybrid ViT", 16, "timm:mobilevit_xxs", "timm:levit_128s", "timm:pvt_v2_b0", "timm:edgenext_xx_small"),
    *_family("Hybrid ViT", 16, "timm:coat_lite_tiny", "timm:botnet26t_256"),
    *_family("PoolFormer", 32, "timm:poolformer_s12"),
    *_family("Segmentation", 8, "torchvision:lraspp_mobilenet_v3_large"),
    *_family("Video", 4, "torchvision:r3d_18", "torchvision:r2plus1d_18"),
    *_family("GPT", 8, "hf:gpt2-small", "hf:gpt2-wide", "hf:opt-small", "hf:gpt-neox-small", "hf:bloom-small"),
    *_family("Llama", 8, "hf:llama-small", "hf:llama-wide", "hf:gemma-small"),
    *_family("BERT", 16, "hf:bert-base-classifier", "hf:roberta-small", "hf:albert-small", "hf:electra-small"),
    *_family("BART", 16, "hf:bart-small"),
    *_family("GPT", 32, "hf:tiny-gpt2", "mini-gpt", is_small=True),
    *_family("Llama", 32, "hf:tiny-llama", is_small=True),
    *_family("BERT", 32, "hf:tiny-bert", "hf:tiny-bert-classifier", is_small=True),
    *_family("ViT", 32, "hf:tiny-vit", "mini-transformer", is_small=True),
    *_family("Translation", 32, "own:translator"),
    *_family("U-Net", 8, "own:large-unet"),
    *_family("U-Net", 32, "unet", is_small=True),
    *_family("Audio", 16, "own:wavenet", is_small=True),
    *_family("Inception", 32, "mini-inception", is_small=True),
    *_family("ResNet", 32, "mini-resnet", is_small=True),
    *_family("Small CNN", 64, "lenet", "cifar-quick", "own:text-cnn", is_small=True),
    *_family("Branchy", 32, "branchy", "branchy:depth=1,branches=8", "branchy:depth=6,branches=1", is_small=True),
    *_family("Branchy", 32, "branchy:depth=4,branches=4", is_small=True),
    *_family("GAN", 64, "gan", "own:conv-autoencoder", is_small=True),
    *_family("Graph", 32, "graph-conv", "own:message-passing", "own:point-net", is_small=True),
    *_family("Recurrent", 32, "two-tower-lstm", "own:lstm-language-model", "own:unrolled-cell", is_small=True),
    *_family("Recommender", 512, "own:recommender", is_small=True),
    *_family("MLP", 128, "own:tiny-mlp", "own:wide-mlp", "own:tabular-mlp", "own:mlp-towers", is_small=True),
)

_LAYERS = {"num_hidden_layers": 3}  # More layers would only repeat the same operations.
_HF_CONFIGS: dict[str, dict[str, Any]] = {
    "hf:t5-small": {"model_type": "t5", "decoder_start_token_id": 0},
    "hf:distilbert": {"model_type": "distilbert"},
    "hf:qwen2-small": {
        "model_type": "qwen2",
        "vocab_size": 32_000,
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_hidden_layers": 6,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
    },
    "hf:gpt2-wide": {"model_type": "gpt2", "hidden_size": 1280, "num_attention_heads": 20, "num_hidden_layers": 2},
    "hf:opt-small": {"model_type": "opt", **_LAYERS},
    "hf:gpt-neox-small": {
        "model_type": "gpt_neox",
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_attention_heads": 8,
        **_LAYERS,
    },
    "hf:bloom-small": {"model_type": "bloom", "vocab_size": 20_000, "hidden_size": 512, "n_head": 8, "n_layer": 3},
    "hf:llama-wide": {
        "model_type": "llama",
        "vocab_size": 16_000,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_attention_heads": 16,
        "num_hidden_layers": 1,
    },
    "hf:gemma-small": {
        "model_type": "gemma",
        "vocab_size": 64_000,
        "hidden_size": 640,
        "intermediate_size": 2560,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        **_LAYERS,
    },
    "hf:roberta-small": {"model_type": "roberta", "max_position_embeddings": 514, **_LAYERS},
    "hf:albert-small": {
        "model_type": "albert",
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_attention_heads": 12,
        **_LAYERS,
    },
    "hf:electra-small": {"model_type": "electra", "num_hidden_layers": 6},
    "hf:bart-small": {
        "model_type": "bart",
        "vocab_size": 16_000,
        "d_model": 512,
        "encoder_layers": 2,
        "decoder_layers": 2,
    },
}


def load_benchmark_workload(settings: Settings) -> Workload:
    """Like `load_workload`, but it also knows the networks that only this benchmark has."""
    name = settings.network
    if name in OWN_NETWORKS:
        return OWN_NETWORKS[name]()
    if name.startswith(RANDOM_LAYERS_PREFIX):
        return random_layers(name, settings.seed)
    if name not in _HF_CONFIGS:
        return load_workload(settings)
    with tempfile.TemporaryDirectory(prefix="lanework-") as folder:
        Path(folder, "config.json").write_text(json.dumps(_HF_CONFIGS[name]))
        return load_workload(settings.model_copy(update={"network": f"hf:{folder}"}))
