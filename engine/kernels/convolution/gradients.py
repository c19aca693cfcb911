"""Ask a convolution's backward pass for only some of its gradients."""

from dataclasses import replace

from ...tape.tape import Operation

# The order of convolution_backward's results, and of its `output_mask`.
INPUT, WEIGHT, BIAS = range(3)


def with_only_gradients(backward: Operation, *wanted: int) -> Operation:
    """Return the operation without its other gradients. It allocates nothing if it computed none of the wanted ones."""
    *arguments, output_mask = backward.args
    mask = [bool(needed) and index in wanted for index, needed in enumerate(output_mask)]
    results = tuple(view if needed else None for view, needed in zip(backward.results, mask, strict=True))
    allocates = tuple(view.buffer for view in results if view)
    return replace(backward, args=(*arguments, mask), results=results, allocates=allocates)
