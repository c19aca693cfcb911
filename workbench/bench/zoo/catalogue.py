"""The zoo's networks, with their groups, families and batch sizes. Importing this does not load torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from lanework.engine.errors import unknown_name


class Group(StrEnum):
    TUNED = "tuned"
    UNSEEN = "unseen"
    FULL_SIZE = "full-size"
    MORE = "more"
    SET_ASIDE = "set-aside"  # Never tune on these, or read their kernel lists to choose what to optimise.


class Family(StrEnum):
    CONVOLUTIONAL = "convolutional"
    VISION_TRANSFORMER = "vision-transformer"
    TEXT_TRANSFORMER = "text-transformer"
    DENSE_PREDICTION = "dense-prediction"
    DIFFUSION = "diffusion"
    SPEECH = "speech"
    STATE_SPACE = "state-space"
    HYBRID = "hybrid"
    RECURRENT = "recurrent"
    SPARSE = "sparse"


@dataclass(frozen=True)
class ZooNetwork:
    name: str
    family: Family
    builder: str  # A module in `networks`, and its function.
    batch: int
    optimizer: Literal["sgd", "adamw"] = "adamw"
    memory_gib: int = 4  # A generous estimate of one process's GPU memory. It only limits how many run at once.


_CNN = Family.CONVOLUTIONAL
_VIT = Family.VISION_TRANSFORMER
_TEXT = Family.TEXT_TRANSFORMER
GROUPS = {
    Group.TUNED: (
        ZooNetwork("googlenet", _CNN, "classifiers:googlenet", batch=32, optimizer="sgd", memory_gib=3),
        ZooNetwork("squeezenet1_1", _CNN, "classifiers:squeezenet", batch=32, optimizer="sgd", memory_gib=2),
        ZooNetwork("inception_v3", _CNN, "classifiers:inception_v3", batch=32, optimizer="sgd"),
        ZooNetwork("resnet50", _CNN, "classifiers:resnet50", batch=32, optimizer="sgd"),
        ZooNetwork("efficientnet_b0", _CNN, "classifiers:efficientnet_b0", batch=32, optimizer="sgd"),
        ZooNetwork("convnext_tiny", _CNN, "classifiers:convnext_tiny", batch=32, memory_gib=5),
        ZooNetwork("vit_small_patch16_224", _VIT, "classifiers:vit_small", batch=32),
        ZooNetwork("bert", _TEXT, "language:bert", batch=16),
        ZooNetwork("gpt2", _TEXT, "language:gpt2", batch=4, memory_gib=6),
        ZooNetwork("llama", _TEXT, "language:llama", batch=4, memory_gib=6),
    ),
    Group.UNSEEN: (
        ZooNetwork(
            "mobilenet_v3_large", _CNN, "classifiers:mobilenet_v3_large", batch=32, optimizer="sgd", memory_gib=3
        ),
        ZooNetwork("unet", Family.DENSE_PREDICTION, "dense_prediction:unet", batch=8, memory_gib=3),
        ZooNetwork("regnet_y_800mf", _CNN, "classifiers:regnet_y_800mf", batch=32, optimizer="sgd", memory_gib=3),
        ZooNetwork("denoiser@64", Family.DIFFUSION, "diffusion:denoiser", batch=64),
        ZooNetwork("swin_t", _VIT, "classifiers:swin_t", batch=32, memory_gib=5),
        ZooNetwork("recommender", Family.SPARSE, "sparse:recommender", batch=2048, memory_gib=2),
        ZooNetwork("moe", Family.SPARSE, "language:mixture_of_experts", batch=4),
        ZooNetwork("whisper", Family.SPEECH, "speech:whisper", batch=8),
    ),
    Group.FULL_SIZE: (
        ZooNetwork("resnet50@256", _CNN, "classifiers:resnet50", batch=256, optimizer="sgd", memory_gib=17),
        ZooNetwork("gpt2-1024@8", _TEXT, "language:gpt2_for_pretraining", batch=8, memory_gib=16),
        ZooNetwork("vit_base_patch16_224@64", _VIT, "classifiers:vit_base", batch=64, memory_gib=9),
        ZooNetwork("qwen-lora", _TEXT, "language:qwen_lora", batch=4, memory_gib=13),
    ),
    Group.MORE: (
        ZooNetwork("bart-base", _TEXT, "language:bart_base", batch=8, memory_gib=6),
        ZooNetwork("cspdarknet53", _CNN, "classifiers:cspdarknet53", batch=32, optimizer="sgd", memory_gib=5),
        ZooNetwork("mixer_s16_224", _VIT, "classifiers:mlp_mixer", batch=32, memory_gib=3),
        ZooNetwork("mobilevit_s", Family.HYBRID, "classifiers:mobilevit_s", batch=32, memory_gib=5),
        ZooNetwork("lfm2", Family.HYBRID, "language:lfm2", batch=4, memory_gib=5),
        ZooNetwork("latent-vae", Family.DIFFUSION, "diffusion:latent_vae", batch=16),
        ZooNetwork("s4", Family.STATE_SPACE, "sequences:s4", batch=16),
        ZooNetwork("lstm-lm", Family.RECURRENT, "sequences:lstm_language_model", batch=64, memory_gib=3),
        ZooNetwork("wavenet", Family.SPEECH, "speech:wavenet", batch=16),
        ZooNetwork("message-passing", Family.SPARSE, "sparse:message_passing", batch=64, memory_gib=3),
    ),
    Group.SET_ASIDE: (
        ZooNetwork("wav2vec2-base", Family.SPEECH, "speech:wav2vec2_base", batch=8),
        ZooNetwork("conformer", Family.SPEECH, "speech:conformer", batch=16),
        ZooNetwork("dit-s2", Family.DIFFUSION, "diffusion:dit_s2", batch=32),
        ZooNetwork("resnet50-fpn", Family.DENSE_PREDICTION, "dense_prediction:resnet50_fpn", batch=8, optimizer="sgd"),
        ZooNetwork("mamba", Family.STATE_SPACE, "sequences:mamba", batch=4, memory_gib=5),
        ZooNetwork("maxvit_t", Family.HYBRID, "classifiers:maxvit_t", batch=32, memory_gib=8),
        ZooNetwork("gru-translator", Family.RECURRENT, "sequences:gru_translator", batch=64, memory_gib=3),
        ZooNetwork("t5-small", _TEXT, "language:t5_small", batch=16, memory_gib=5),
        ZooNetwork("densenet121", _CNN, "classifiers:densenet121", batch=32, optimizer="sgd"),
        ZooNetwork("gemma", _TEXT, "language:gemma", batch=4, memory_gib=7),
    ),
}
NETWORKS = {network.name: network for members in GROUPS.values() for network in members}
# The member of each family whose tiny version the tests fuse, and which the suite runs by default on a CPU.
TINY_MEMBERS = {
    Family.CONVOLUTIONAL: "regnet_y_800mf",
    Family.VISION_TRANSFORMER: "vit_small_patch16_224",
    Family.TEXT_TRANSFORMER: "llama",
    Family.DENSE_PREDICTION: "unet",
    Family.DIFFUSION: "denoiser@64",
    Family.SPEECH: "wavenet",
    Family.STATE_SPACE: "s4",
    Family.HYBRID: "mobilevit_s",
    Family.RECURRENT: "lstm-lm",
    Family.SPARSE: "recommender",
}


def select_networks(names: Sequence[str]) -> list[ZooNetwork]:
    """Return the networks that these names of networks, groups and families stand for, in order and once each."""
    choices: dict[str, Sequence[ZooNetwork]] = {name: [network] for name, network in NETWORKS.items()}
    choices |= {group.value: members for group, members in GROUPS.items()}
    choices |= {family.value: [item for item in NETWORKS.values() if item.family is family] for family in Family}
    for name in names:
        if name not in choices:
            raise unknown_name("zoo network, group or family", name, choices)
    return list(dict.fromkeys(network for name in names for network in choices[name]))
