"""The names that people give to the columns of a table of texts and labels."""

import re

# In each pair, a name from the first group is preferred to any from the second.
TEXT_NAMES = (
    ("text", "texts"),
    (
        *("sentence", "sentences", "review", "reviewtext", "content", "body", "message", "sms", "tweet", "comment"),
        *("commenttext", "document", "article", "phrase", "utterance", "description"),
    ),
)
LABEL_NAMES = (
    ("label", "labels"),
    ("target", "class", "classindex", "category", "sentiment", "polarity", "intent", "topic", "emotion", "y"),
)
_BOOKKEEPING_WORDS = ("id", "ids", "idx", "index", "uuid", "guid", "unnamed", "split", "fold", "date", "url", "source")


def plain_name(name: str) -> str:
    """Return a column's name without case, separators, or the keys that it is nested under."""
    return re.sub(r"[\W_]", "", name.rpartition(".")[2].casefold())


def is_bookkeeping_name(name: str) -> bool:
    """Return whether a name such as `tweet_id`, `PhraseId` or `split` marks a column that is neither text nor label."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    return bool(words) and words[-1].lower() in _BOOKKEEPING_WORDS


def is_known_name(cell: str) -> bool:
    """Return whether a cell is a usual name for a column, which suggests that its row is a header."""
    known = (*TEXT_NAMES, *LABEL_NAMES, _BOOKKEEPING_WORDS)
    name = re.sub(r"[\s_#\"-]", "", cell.casefold())
    return any(name in names for names in known)
