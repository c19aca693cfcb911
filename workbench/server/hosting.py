"""Limits on what a visitor to a shared server may run."""

import math
import re
from collections.abc import Sequence

from lanework.engine.errors import InputError
from lanework.engine.runs.outside_files import MAX_UNPACKED_BYTES
from lanework.engine.spec.settings import Settings
from lanework.engine.spec.sweeps import values_of
from lanework.engine.workloads.caffe.net import Net
from lanework.engine.workloads.hf_configs import SMALL_CONFIGS
from lanework.sample_nets import is_sample

from ..jobs.messages import Limits
from ..privacy import is_hosted

LIMITS = Limits(seconds=300, memory_mib=8192)
MOST_STEPS = 1000
MOST_BATCH = 512
MOST_BATCH_VALUES = 64 * 3 * 224 * 224
MOST_PARAMETERS = 200_000_000
MOST_UNPACKED_BYTES = 256 * 2**20
MOST_WAITING, MOST_WAITING_EACH = 60, 2
VISITORS_DATA = ("digits", "synthetic")


def check_visitors_settings(settings: Settings) -> None:
    """Visitors choose among names; nothing that they type is used as a path."""
    source, _, name = settings.network.partition(":")
    stock = source in ("torchvision", "timm") and name.isidentifier()
    if not (is_sample(settings.network) or stock or (source == "hf" and name in SMALL_CONFIGS)):
        raise InputError(
            "This shared server runs samples, torchvision:NAME, timm:NAME and "
            f"hf:{', hf:'.join(SMALL_CONFIGS)}, and opens no files."
        )
    _check_size(settings, settings.input_shape or ())


def check_visitors_caffe(settings: Settings, net: Net, stages: Sequence[str]) -> None:
    """The network is named `PATH:STAGE,…`. The server chose PATH, and a stage such as `../x` must not change it."""
    if net.parameter_count > MOST_PARAMETERS:
        raise InputError(f"This shared server allows {MOST_PARAMETERS:,} parameters at most.")
    if not all(re.fullmatch(r"[\w-]+", stage) for stage in stages):
        raise InputError("On this shared server, a stage's name may have only letters, digits, - and _.")
    _check_size(settings, net.shapes[0][1:])


def check_room_in_line(waiting_owners: Sequence[str], owner: str) -> None:
    if waiting_owners.count(owner) >= MOST_WAITING_EACH:
        raise InputError(f"You have {MOST_WAITING_EACH} runs waiting already. Let one start, or cancel one.")
    if len(waiting_owners) >= MOST_WAITING:
        raise InputError(f"{MOST_WAITING} runs are waiting already. Try again shortly.")


def unpacked_limit() -> int:
    return MOST_UNPACKED_BYTES if is_hosted() else MAX_UNPACKED_BYTES


def _check_size(settings: Settings, input_shape: tuple[int, ...]) -> None:
    if settings.data not in (None, *VISITORS_DATA):
        raise InputError(f"This shared server offers {' and '.join(VISITORS_DATA)} data, and opens no files.")
    if settings.weights or settings.save_weights:
        raise InputError("This shared server neither loads nor saves weights.")
    batch = max([settings.batch, *(values_of(settings, "batch") if "batch" in settings.over else ())])
    if settings.steps > MOST_STEPS or batch > MOST_BATCH:
        raise InputError(f"This shared server allows {MOST_STEPS:,} steps and a batch of {MOST_BATCH} at most.")
    if batch * math.prod(input_shape) > MOST_BATCH_VALUES:
        raise InputError(f"This shared server allows {MOST_BATCH_VALUES:,} input values in a batch at most.")
