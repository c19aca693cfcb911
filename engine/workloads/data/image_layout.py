"""Work out which folders of an image data set are its splits, and which its classes.

photos/                 a wrapper folder, as an unpacked archive leaves, is skipped
  Training/cat/1.jpg    a split is recognised by a word in its name, and holds one folder per class
  Testing/Cat/2.jpg     its classes are matched to the training classes, ignoring case
"""

import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ...errors import InputError
from .summary import ONE_CLASS_WARNING, TEST_WORDS, TRAINING_WORDS, VALIDATION_WORDS, short_list

_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".tga"),
)
_UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".dcm", ".nii", ".nii.gz", ".npy", ".exr", ".cr2", ".nef", ".dng", ".svg")
_HIDDEN_PREFIXES = (".", "__MACOSX", "@eaDir")
_MAX_FOLDERS_BESIDE_SPLITS = 4

PathsByClass = dict[str, list[str]]


@dataclass(frozen=True)
class FolderLayout:
    """A data set's image files by split and class, and what to tell the user about them."""

    train: PathsByClass
    held_out: PathsByClass  # Keyed by the training classes' names. Empty if the folder has no held-out split.
    sources: tuple[str, ...]  # Where the training images came from, and then the held-out ones.
    unused: tuple[str, ...]
    warnings: tuple[str, ...]


@dataclass(eq=False)
class _Folder:
    path: Path
    files: list[str] = field(default_factory=list)  # The images directly inside it.
    subfolders: list["_Folder"] = field(default_factory=list)  # Only those that contain images.

    @cached_property
    def images(self) -> list[str]:
        """The images at any depth."""
        return sorted([*self.files, *(path for folder in self.subfolders for path in folder.images)])

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def subfolder_names(self) -> frozenset[str]:
        return frozenset(_comparable(folder.name) for folder in self.subfolders)

    def is_named(self, words: Sequence[str]) -> bool:
        """Return whether the name contains one of `words`.

        `seg_train`, `Training Set`, `train2017` and `trainData` all contain "train", and `strain` does not.
        """
        name_words = re.findall(r"t10k|[A-Z]?[a-z]+|[A-Z]+", self.name)
        return any(re.sub("(set|data|images)$", "", word.lower()) in words for word in name_words)

    def subfolders_named(self, words: Sequence[str]) -> list["_Folder"]:
        """Return the subfolders whose names contain one of `words`, shortest name first."""
        matches = [folder for folder in self.subfolders if folder.is_named(words)]
        return sorted(matches, key=lambda folder: len(folder.name))

    def unwrapped(self) -> "_Folder":
        """Return the first folder, from this one down, that is more than a wrapper around a single subfolder."""
        if len(self.subfolders) != 1:
            return self
        child = self.subfolders[0]
        is_class_folder = not child.subfolders or len(child.files) >= len(child.images) / 2
        return self if is_class_folder else child.unwrapped()


def read_layout(root: Path) -> FolderLayout:
    """Scan a folder, and return its images by split and class."""
    unsupported: list[str] = []
    top = _scan(root, unsupported, ancestors=()).unwrapped()
    warnings = []
    if unsupported:
        warnings.append(f"{len(unsupported):,} files are left out, as their format cannot be read: {unsupported[0]}.")
    if not top.subfolders:
        problem = f"{root} has no images in subfolders. It needs one subfolder for each class."
        raise InputError(" ".join([problem, *warnings]))

    train_folder, held_out_folders = _find_splits(top)
    class_root = (train_folder or top).unwrapped()
    train = _images_by_class(class_root, warnings)
    held_out: PathsByClass = {}
    used_folders = [train_folder] if train_folder else list(top.subfolders)
    for folder in held_out_folders:
        held_out = _match_classes(folder, train, warnings)
        if held_out:
            used_folders.append(folder)
            break
    if held_out_folders and not held_out:
        warnings.append(
            f"{held_out_folders[0].name}/ has no folder for any training class, so a fifth of the rest is held out."
        )

    sources = [f"{folder.name}/" for folder in used_folders] if train_folder else [f"{top.name}/"]
    splits_inside_classes = None if train_folder else _splits_inside_classes(class_root)
    if splits_inside_classes:
        train, held_out = splits_inside_classes
        sources = ["each class's training folder", "its held-out one"]
    elif len(train) > 1 and _have_same_subfolders(class_root.subfolders):
        repeated = sorted(class_root.subfolders[0].subfolder_names)
        warnings.append(
            f"{short_list(list(train))} are taken as the classes, though each holds the same folders "
            f"({short_list(repeated)}). If they are splits, name them train and test."
        )
    if len(train) == 1:
        warnings.append(ONE_CLASS_WARNING)
    unused = tuple(f"{folder.name}/" for folder in top.subfolders if folder not in used_folders)
    return FolderLayout(train, held_out, tuple(sources), unused, tuple(warnings))


def _scan(path: Path, unsupported: list[str], ancestors: tuple[Path, ...]) -> _Folder:
    """Return the tree of images under `path`, and add the files of formats that cannot be read to `unsupported`."""
    folder = _Folder(path)
    real_path = path.resolve()
    if real_path in ancestors:  # A symlink to a folder that contains it.
        return folder
    try:
        with os.scandir(path) as listing:
            entries = [entry for entry in listing if not entry.name.startswith(_HIDDEN_PREFIXES)]
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.is_dir():
                subfolder = _scan(Path(entry.path), unsupported, (*ancestors, real_path))
                if subfolder.files or subfolder.subfolders:
                    folder.subfolders.append(subfolder)
            elif entry.name.lower().endswith(_IMAGE_SUFFIXES) and entry.is_file() and entry.stat().st_size:
                folder.files.append(entry.path)
            elif entry.name.lower().endswith(_UNSUPPORTED_SUFFIXES):
                unsupported.append(entry.path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    return folder


def _find_splits(top: _Folder) -> tuple[_Folder | None, list[_Folder]]:
    """Return the training folder and the held-out folders, best first, or `(None, [])` if the folders are classes.

    A folder's name is not enough: beside `bus` and `car`, `train` is a class.
    """
    train = next(iter(top.subfolders_named(TRAINING_WORDS)), None)
    held_out = [*top.subfolders_named(VALIDATION_WORDS), *top.subfolders_named(TEST_WORDS)]
    held_out = [folder for folder in held_out if folder is not train]
    others = [folder for folder in top.subfolders if folder is not train and folder not in held_out]
    if train and train.subfolders:
        if held_out:
            is_split = train.name.lower() in TRAINING_WORDS or len(others) <= _MAX_FOLDERS_BESIDE_SPLITS
        else:
            is_split = len(others) <= 1
        if is_split:
            return train, held_out
    only_splits = len(others) <= (1 if train else 0)
    if held_out and only_splits and len(top.subfolders) > 1:
        names = short_list([folder.name for folder in top.subfolders])
        raise InputError(
            f"{top.path} holds the splits {names}, but no training folder with one subfolder for each class. "
            "Sort the images into such folders, or name one split's folder as the data."
        )
    return None, []


def _images_by_class(folder: _Folder, warnings: list[str]) -> PathsByClass:
    """Return each subfolder's images, leaving out a subfolder that is a copy of the whole data set."""
    if folder.files:
        warnings.append(f"{len(folder.files):,} images lie in {folder.name}/ itself, in no class, and are left out.")
    class_names = folder.subfolder_names
    images = {}
    for subfolder in folder.subfolders:
        has_only_folders = not subfolder.files and len(subfolder.subfolders) > 1
        if has_only_folders and subfolder.subfolder_names <= class_names - {_comparable(subfolder.name)}:
            warnings.append(f"{subfolder.name}/ is left out: it holds the other classes' folders again.")
        else:
            images[subfolder.name] = subfolder.images
    return images


def _match_classes(folder: _Folder, train: PathsByClass, warnings: list[str]) -> PathsByClass:
    """Return a held-out folder's images under the names of the training classes."""
    train_names = {_comparable(name): name for name in train}
    held_out: PathsByClass = {}
    unmatched = []
    for subfolder in folder.unwrapped().subfolders:
        name = subfolder.name if subfolder.name in train else train_names.get(_comparable(subfolder.name))
        if name:
            held_out.setdefault(name, []).extend(subfolder.images)
        else:
            unmatched.append(subfolder.name)
    if held_out and unmatched:
        warnings.append(f"In {folder.name}/, these match no training class, and are left out: {short_list(unmatched)}.")
    return held_out


def _splits_inside_classes(top: _Folder) -> tuple[PathsByClass, PathsByClass] | None:
    """Return the training and held-out images of a layout such as `cat/train/` and `cat/test/`, or None."""

    def images_in(words: Sequence[str]) -> PathsByClass:
        images = {}
        for class_folder in top.subfolders:
            if splits := class_folder.subfolders_named(words):
                images[class_folder.name] = splits[0].images
        return images

    train = images_in(TRAINING_WORDS)
    held_out = images_in((*VALIDATION_WORDS, *TEST_WORDS))
    return (train, held_out) if len(train) == len(top.subfolders) and held_out else None


def _have_same_subfolders(folders: Sequence[_Folder]) -> bool:
    return len({folder.subfolder_names for folder in folders}) == 1 and len(folders[0].subfolders) > 1


def _comparable(name: str) -> str:
    """Return a name without case, separators, or the difference between macOS's accents and other systems'."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())
