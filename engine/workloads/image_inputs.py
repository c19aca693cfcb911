"""Give a network's trained weights the kind of images that they were trained on."""

from collections.abc import Callable
from dataclasses import replace

from ..spec.settings import PRETRAINED, Settings
from .data.array_data import UNSCALED_WARNING
from .data.normalization import ImageNormalization
from .data.samples import Data
from .weights import WeightsFile, read_weights, remember_normalization
from .workload import DetailedWorkload


def initial_weights_file(settings: Settings) -> WeightsFile | None:
    """Return the file that `--weights` names, if it names one."""
    return None if settings.weights is None or settings.weights == PRETRAINED else read_weights(settings.weights)


def choose_normalization(
    settings: Settings, file: WeightsFile | None, published: Callable[[], ImageNormalization | None]
) -> ImageNormalization | None:
    """Return the normalisation that the initial weights expect, or None for the default scaling.

    A file that Lanework saved says which it expects. Any other file is taken to follow the network's `published` one,
    as a downloaded or fine-tuned checkpoint does.
    """
    if settings.weights is None:
        return None
    if file is not None and file.saved_by_lanework:
        return file.normalization
    return published()


def with_normalization(workload: DetailedWorkload, normalization: ImageNormalization | None) -> DetailedWorkload:
    """Return the workload with its images normalised. Weights that are saved from it record the normalisation."""
    if normalization is None:
        return workload
    remember_normalization(workload.model, normalization)
    read_data = workload.read_data
    if read_data is not None:
        return replace(workload, read_data=lambda settings: _normalized(read_data(settings), normalization))
    return replace(workload, adapt_data=lambda data: _normalized(workload.adapt_data(data), normalization))


def _normalized(data: Data, normalization: ImageNormalization) -> Data:
    if data.fit_to is None:  # Noise, or a Workload's own tensors.
        return data
    if data.pixel_range is None:
        low, high = data.value_range
        warning = (
            f"The values in {data.name} go from {low:.4g} to {high:.4g}, which is no usual range for pixels, so they "
            f"are taken to be normalised already. The weights expect {normalization}, for pixels from 0 to 1."
        )
        return replace(data, warnings=(*data.warnings, warning))
    black, white = data.pixel_range
    return replace(
        data,
        normalization=normalization,
        reading=(
            f"{data.reading} Then, with {black:.4g} as black and {white:.5g} as white, images are normalised as the "
            f"weights expect: {normalization}."
        ),
        warnings=tuple(warning for warning in data.warnings if warning != UNSCALED_WARNING),
    )
