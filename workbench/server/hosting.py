"""Limits on what anyone but the owner may run or upload: a shared server's visitors, and a local server's guests."""

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lanework.engine.errors import InputError
from lanework.engine.runs.input_files import MAX_UNPACKED_BYTES
from lanework.engine.spec.settings import Settings
from lanework.engine.spec.sweeps import values_of
from lanework.engine.workloads.hf_configs import SMALL_CONFIGS
from lanework.sample_nets import is_sample

from ..privacy import is_hosted
from .session import visitor

if TYPE_CHECKING:
    from lanework.engine.workloads.caffe.net import Net

MAX_STEPS = 1000
MAX_BATCH = 512
MAX_BATCH_VALUES = 64 * 3 * 224 * 224
MAX_PARAMETERS = 200_000_000
MAX_UPLOAD_MB = 50
MAX_VISITOR_UNPACKED_BYTES = 256 * 2**20
VISITOR_DATASETS = ("digits", "synthetic")


def refusal(rule: str) -> str:
    """Return the sentence that states a limit. `rule` completes "This server ..."."""
    if is_hosted():
        return f"This shared server {rule}."
    return f"Without the owner's link, this is a shared server that {rule}."


def check_visitors_settings(settings: Settings) -> None:
    """Raise InputError unless a visitor may start this run. Nothing that a visitor types is used as a path."""
    source, _, name = settings.network.partition(":")
    is_vision_model = source in ("torchvision", "timm") and name.isidentifier()
    is_small_config = source == "hf" and name in SMALL_CONFIGS
    if not (is_sample(settings.network) or is_vision_model or is_small_config):
        configs = ", ".join(f"hf:{config}" for config in SMALL_CONFIGS)
        raise InputError(refusal(f"runs samples, torchvision:NAME, timm:NAME and {configs}, and opens no files"))
    _check_data_and_size(settings, settings.input_shape or ())


def check_visitors_caffe(settings: Settings, net: "Net", stages: Sequence[str]) -> None:
    """Raise InputError unless a visitor may run this Caffe network."""
    if net.parameter_count > MAX_PARAMETERS:
        raise InputError(refusal(f"allows at most {MAX_PARAMETERS:,} parameters"))
    # The network is named `PATH:STAGE,…`. The server chose PATH, and a stage such as `../x` must not change it.
    if not all(re.fullmatch(r"[\w-]+", stage) for stage in stages):
        raise InputError(refusal("allows only letters, digits, - and _ in the name of a stage"))
    _check_data_and_size(settings, net.shapes[0][1:])


def unpacked_limit() -> int:
    """Return how many bytes the current visitor's upload may take once decompressed."""
    return MAX_UNPACKED_BYTES if visitor().is_owner else MAX_VISITOR_UNPACKED_BYTES


def upload_limit_mb() -> int | None:
    """Return the size limit to show on the current visitor's file uploaders. None stands for the server's own."""
    return None if visitor().is_owner else MAX_UPLOAD_MB


def _check_data_and_size(settings: Settings, input_shape: tuple[int, ...]) -> None:
    if settings.data is not None and settings.data not in VISITOR_DATASETS:
        raise InputError(refusal(f"offers {' and '.join(VISITOR_DATASETS)} data, and opens no files"))
    if settings.weights or settings.save_weights:
        raise InputError(refusal("neither loads nor saves weights"))
    largest_batch = settings.batch
    if "batch" in settings.over:
        largest_batch = max([largest_batch, *values_of(settings, "batch")])
    if settings.steps > MAX_STEPS or largest_batch > MAX_BATCH:
        raise InputError(refusal(f"allows at most {MAX_STEPS:,} steps and a batch of {MAX_BATCH}"))
    if largest_batch * math.prod(input_shape) > MAX_BATCH_VALUES:
        raise InputError(refusal(f"allows at most {MAX_BATCH_VALUES:,} input values in a batch"))
