"""Which folders of a data set are its splits and its classes.

photos/                 a wrapper, as an unpacked archive leaves, is stepped into
  Training/cat/1.jpg    a split is known by a word in its name, and holds a folder a class
  Testing/Cat/2.jpg     its classes are matched to the training ones, whatever their case
"""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ...errors import InputError
from .summary import ONE_CLASS_WARNING, TEST_WORDS, TRAINING_WORDS, VALIDATION_WORDS, short_list

_ENDINGS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".tga"),
)
_UNREADABLE_ENDINGS = (".heic", ".heif", ".dcm", ".nii", ".nii.gz", ".npy", ".exr", ".cr2", ".nef", ".dng", ".svg")
_HIDDEN = (".", "__MACOSX", "@eaDir")
_HELD_OUT_WORDS = (*VALIDATION_WORDS, *TEST_WORDS)

PathsByClass = dict[str, list[str]]


@dataclass(frozen=True)
class Layout:
    train: PathsByClass
    held_out: PathsByClass  # Under the training classes' names. Empty if the folder sets none apart.
    sources: tuple[str, ...]
    unused: tuple[str, ...]
    warnings: tuple[str, ...]


@dataclass(eq=False)
class _Folder:
    path: Path
    own: list[str] = field(default_factory=list)
    inner: list["_Folder"] = field(default_factory=list)  # Only those that hold images.

    @cached_property
    def images(self) -> list[str]:
        return sorted([*self.own, *(path for folder in self.inner for path in folder.images)])

    @property
    def name(self) -> str:
        return self.path.name

    def is_named(self, words: Sequence[str]) -> bool:
        """`seg_train`, `Training Set`, `train2017` and `trainData` are all named train; `strain` is not."""
        spelt = re.findall(r"t10k|[A-Z]?[a-z]+|[A-Z]+", self.name)
        return any(re.sub("(set|data|images)$", "", word.lower()) in words for word in spelt)

    def unwrapped(self) -> "_Folder":
        only = self.inner[0] if len(self.inner) == 1 else None
        return only.unwrapped() if only and only.inner and len(only.own) < len(only.images) / 2 else self


def read_layout(root: Path) -> Layout:
    unreadable: list[str] = []
    top = _scan(root, unreadable, ()).unwrapped()
    warnings = []
    if unreadable:
        warnings.append(f"{len(unreadable):,} files are left out, as their format cannot be read: {unreadable[0]}.")
    if not top.inner:
        raise InputError(
            " ".join([f"{root} has no images in subfolders. It needs one subfolder for each class.", *warnings])
        )
    train_folder, apart = _splits(top)
    classes = (train_folder or top).unwrapped()
    train = _by_class(classes, warnings)
    held_out: PathsByClass = {}
    used = [train_folder] if train_folder else top.inner
    for folder in apart:
        if held_out := _matched(folder, train, warnings):
            used = [*used, folder]
            break
    if apart and not held_out:
        warnings.append(f"{apart[0].name}/ has no folder for any training class, so a fifth of the rest is held out.")
    sources = [f"{folder.name}/" for folder in used] if train_folder else [f"{top.name}/"]
    if not train_folder and (inside := _split_inside_classes(classes)):
        (train, held_out), sources = inside, ["each class's training folder", "its held-out one"]
    elif len({_names_in(folder) for folder in classes.inner}) == 1 and len(classes.inner[0].inner) > 1 < len(train):
        warnings.append(
            f"{short_list(list(train))} are taken as the classes, though each holds the same folders "
            f"({short_list(sorted(_names_in(classes.inner[0])))}). If they are splits, name them train and test."
        )
    unused = tuple(f"{folder.name}/" for folder in top.inner if folder not in used)
    return Layout(
        train, held_out, tuple(sources), unused, (*warnings, *([ONE_CLASS_WARNING] if len(train) == 1 else []))
    )


def _scan(path: Path, unreadable: list[str], above: tuple[Path, ...]) -> _Folder:
    folder, real = _Folder(path), path.resolve()
    if real in above:  # A link to a folder that holds it.
        return folder
    try:
        with os.scandir(path) as listing:
            entries = sorted((entry for entry in listing if not entry.name.startswith(_HIDDEN)), key=lambda e: e.name)
        for entry in entries:
            if entry.is_dir():
                inner = _scan(Path(entry.path), unreadable, (*above, real))
                folder.inner += [inner] if inner.own or inner.inner else []
            elif entry.name.lower().endswith(_ENDINGS) and entry.is_file() and entry.stat().st_size:
                folder.own.append(entry.path)
            elif entry.name.lower().endswith(_UNREADABLE_ENDINGS):
                unreadable.append(entry.path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    return folder


def _named(folder: _Folder, words: Sequence[str]) -> list[_Folder]:
    return sorted((inner for inner in folder.inner if inner.is_named(words)), key=lambda inner: len(inner.name))


def _splits(top: _Folder) -> tuple[_Folder | None, list[_Folder]]:
    """The training folder and the held-out ones, best first. Beside `bus` and `car`, `train` is a class."""
    train = next(iter(_named(top, TRAINING_WORDS)), None)
    apart = [f for words in (VALIDATION_WORDS, TEST_WORDS) for f in _named(top, words) if f is not train]
    others = [folder for folder in top.inner if folder is not train and folder not in apart]
    most_others = 1 if not apart else len(others) if train and train.name.lower() in TRAINING_WORDS else 4
    if train and train.inner and len(others) <= most_others:
        return train, apart
    if len(others) < 2 and apart and len(top.inner) > 1 and (train or not others):
        raise InputError(
            f"{top.path} holds the splits {short_list([folder.name for folder in top.inner])}, but no training folder with "
            "one subfolder for each class. Sort the images into such folders, or name one split's folder as the data."
        )
    return None, []


def _by_class(folder: _Folder, warnings: list[str]) -> PathsByClass:
    if folder.own:
        warnings.append(f"{len(folder.own):,} images lie in {folder.name}/ itself, in no class, and are left out.")
    names, found = _names_in(folder), {}
    for inner in folder.inner:
        if not inner.own and len(inner.inner) > 1 and _names_in(inner) <= names - {_plain(inner.name)}:
            warnings.append(f"{inner.name}/ is left out: it holds the other classes' folders again.")
        else:
            found[inner.name] = inner.images
    return found


def _matched(folder: _Folder, train: PathsByClass, warnings: list[str]) -> PathsByClass:
    by_plain = {_plain(name): name for name in train}
    held_out: PathsByClass = {}
    strangers = []
    for inner in folder.unwrapped().inner:
        if name := inner.name if inner.name in train else by_plain.get(_plain(inner.name)):
            held_out[name] = [*held_out.get(name, ()), *inner.images]
        else:
            strangers.append(inner.name)
    if held_out and strangers:
        warnings.append(f"In {folder.name}/, these are no training class, and are left out: {short_list(strangers)}.")
    return held_out


def _split_inside_classes(top: _Folder) -> tuple[PathsByClass, PathsByClass] | None:
    """As in `cat/train/` and `cat/test/`."""

    def images(words: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
        return ((folder.name, found[0].images) for folder in top.inner if (found := _named(folder, words)))

    train, held_out = dict(images(TRAINING_WORDS)), dict(images(_HELD_OUT_WORDS))
    return (train, held_out) if len(train) == len(top.inner) and held_out else None


def _names_in(folder: _Folder) -> frozenset[str]:
    return frozenset(_plain(inner.name) for inner in folder.inner)


def _plain(name: str) -> str:
    """Without case, separators, or the difference between macOS's accents and other systems'."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())
