"""What the readers of arrays and of folders share: the words for a split, and how to say what was read."""

from collections.abc import Sequence

from .samples import Samples

TRAINING_WORDS = ("train", "training", "trn")
VALIDATION_WORDS = ("val", "valid", "validation", "dev", "eval", "evaluation", "holdout")
TEST_WORDS = ("test", "testing", "t10k", "tst")
ONE_CLASS = "The data has only one class, so its accuracy means nothing."
_NAMES_SHOWN = 6


def some(names: Sequence[object]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(str, names[:_NAMES_SHOWN])) + more


def statement(classes: int, names: str, train: Samples, held_out: Samples, sources: Sequence[str], values: str) -> str:
    """`sources` names the training samples' origin, and then that of the held-out ones if they have their own."""
    origin, apart = (f" from {sources[0]}", f"from {sources[1]}") if len(sources) > 1 else ("", "at random")
    return (
        f"{classes:,} class{'es' * (classes != 1)} ({names}); "
        f"{len(train):,} to train on{origin} and {len(held_out):,} held out {apart}; {values}."
    )
