"""What the readers of data share: the words that name a split, and the sentence that says what was read."""

from collections.abc import Sequence

from .samples import Samples

TRAINING_WORDS = ("train", "training", "trn")
VALIDATION_WORDS = ("val", "valid", "validation", "dev", "eval", "evaluation", "holdout")
TEST_WORDS = ("test", "testing", "t10k", "tst")
ONE_CLASS_WARNING = "The data has only one class, so its accuracy means nothing."
_MAX_NAMES_SHOWN = 6


def short_list(names: Sequence[object], limit: int = _MAX_NAMES_SHOWN) -> str:
    """Return the first few names, separated by commas, and how many more there are."""
    shown = ", ".join(map(str, names[:limit]))
    return f"{shown} and {len(names) - limit:,} more" if len(names) > limit else shown


def format_shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))


def summarize(
    train: Samples, held_out: Samples, *, classes: int, class_names: str, sources: Sequence[str], values: str
) -> str:
    """Return the sentence that tells the user how a data set was read.

    `sources` names where the training samples came from, and then the held-out ones if they have their own source.
    """
    if len(sources) > 1:
        counts = f"{len(train):,} to train on from {sources[0]} and {len(held_out):,} held out from {sources[1]}"
    else:
        counts = f"{len(train):,} to train on and {len(held_out):,} held out at random"
    noun = "class" if classes == 1 else "classes"
    return f"{classes:,} {noun} ({class_names}); {counts}; {values}."
