"""Sees each change that a script makes to the file system just before it happens, and saves the original.

Python raises an audit event before `open` and before the functions of `os`, on which pathlib, shutil, logging and
NumPy are built. PyTorch's and safetensors' writers are native code and raise none, so they are intercepted.
Other programs that the script starts, and other native libraries that open files themselves, are not seen.
"""

import errno
import gc
import gzip
import io
import multiprocessing.spawn
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.numpy
import safetensors.torch
import torch

from lanework.engine.device.patches import intercept
from lanework.engine.errors import RunError
from lanework.engine.runs import folders

from .journal import BACKUP_FOLDER_PREFIX, Journal

PathOrDescriptor = str | bytes | os.PathLike[str] | int

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CACHE_FOLDER_NAMES = {"__pycache__", ".triton", ".nv", "torch_extensions"}
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "PYTHONPYCACHEPREFIX")


class FileWatcher:
    """Journals the changes of every thread of this process, and of the processes that multiprocessing starts."""

    def __init__(self, journal_folder: Path, script: Path, on_error: Callable[[RunError], None] | None = None) -> None:
        """`on_error` is called if an original cannot be saved. If it returns, the script's call raises instead."""
        self._journal = Journal(journal_folder)
        self._script = script.resolve()
        self._on_error = on_error
        self._pid = os.getpid()
        self._thread = threading.local()
        self._patches = ExitStack()
        self._ignored_folders = _lanework_and_cache_folders(self._script)
        self._handlers: dict[str, Callable[..., None]] = {
            "open": lambda path, mode, flags: self._before_open(path, flags),
            "os.truncate": lambda path, length: self._before_write(_resolve(path), truncates=False),
            "os.remove": self._before_name_change,
            "os.rmdir": self._before_name_change,
            "os.mkdir": lambda path, mode, dir_fd: self._before_create(path, dir_fd),
            "os.symlink": lambda target, path, dir_fd: self._before_create(path, dir_fd),
            "os.link": self._before_link,
            "os.rename": self._before_rename,  # Also raised by os.replace.
            "os.chmod": lambda path, mode, dir_fd: self._before_change(_resolve(path, dir_fd)),
            "os.chown": lambda path, uid, gid, dir_fd: self._before_change(_resolve(path, dir_fd)),
            "os.utime": lambda path, times, ns, dir_fd: self._before_change(_resolve(path, dir_fd)),
        }

    def install(self) -> None:
        """Watch until the process ends. Python cannot remove an audit hook."""
        native_classes: Any = torch._C
        interceptions: list[tuple[object, str, Callable[..., Any]]] = [
            (os, "open", self._os_open),
            (native_classes.PyTorchFileWriter, "__init__", self._torch_write),  # Behind torch.save and torch.export.
            (native_classes.ScriptModule, "save", self._torch_write),
            (safetensors, "serialize_file", self._safetensors_write),
            (safetensors.numpy, "serialize_file", self._safetensors_write),
            (safetensors.torch, "serialize_file", self._safetensors_write),
            (multiprocessing.spawn, "get_preparation_data", self._prepare_spawned_process),
        ]
        for owner, name, handler in interceptions:
            self._patches.enter_context(intercept(owner, name, handler, all_threads=True))
        handlers = self._handlers

        def on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                self._handle(handlers[event], *arguments)

        sys.addaudithook(on_audit_event)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave this thread's changes out of the journal within the block."""
        was_paused = getattr(self._thread, "paused", False)
        self._thread.paused = True
        try:
            yield
        finally:
            self._thread.paused = was_paused

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling a watcher installs a new one, which is how a spawned process gets its own."""
        return _install_watcher, (self._journal.folder, self._script)

    def _handle(self, handler: Callable[..., None], *arguments: Any) -> None:
        if not getattr(self._thread, "paused", False):
            with self.paused():  # The journal's own writes raise audit events too.
                handler(*arguments)

    def _os_open(
        self, original: Callable[..., int], path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        """Handle `os.open` here, because its audit event leaves out `dir_fd`."""
        self._handle(self._before_open, path, flags, dir_fd)
        with self.paused():
            return original(path, flags, mode, dir_fd=dir_fd)

    def _torch_write(self, original: Callable[..., Any], writer: object, /, *args: Any, **kwargs: Any) -> Any:
        destination = args[0] if args else kwargs.get("filename")
        if isinstance(destination, str | os.PathLike):  # Otherwise it is a file that is open already.
            self._handle(self._before_open, destination, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        return original(writer, *args, **kwargs)

    def _safetensors_write(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        filename = args[1] if len(args) > 1 else kwargs.get("filename")
        # Depending on its version, safetensors writes through a symlink or renames a new file over it.
        self._handle(self._before_name_change, filename, None)
        self._handle(self._before_open, filename, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        return original(*args, **kwargs)

    def _prepare_spawned_process(self, original: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
        """Add this watcher to what a spawned process unpickles before it imports the script."""
        return original(name) | {"lanework_file_watcher": self}

    def _before_open(self, path: PathOrDescriptor, flags: int, dir_fd: int | None = None) -> None:
        if not flags & _WRITE_FLAGS or isinstance(path, int):  # A descriptor was seen when it was opened.
            return
        if flags & os.O_EXCL:
            self._before_create(path, dir_fd)
        else:
            self._before_write(_resolve(path, dir_fd), truncates=bool(flags & os.O_TRUNC))

    def _before_write(self, path: Path | None, *, truncates: bool) -> None:
        if path is None or not self._is_watched(path):
            return
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            return  # It has no content to lose, or the script's call will fail.
        with self._reporting_errors(path):
            self._journal.before_write(path, truncates=truncates)

    def _before_change(self, path: Path | None) -> None:
        if path is not None and self._is_watched(path):
            with self._reporting_errors(path):
                self._journal.before_change(path)

    def _before_name_change(self, path: PathOrDescriptor, dir_fd: int | None) -> None:
        self._before_change(_resolve(path, dir_fd, follow_symlink=False))

    def _before_create(self, path: PathOrDescriptor, dir_fd: int | None) -> None:
        if (resolved := _resolve(path, dir_fd, follow_symlink=False)) and not os.path.lexists(resolved):
            self._before_change(resolved)

    def _before_link(self, source: Any, destination: Any, source_dir_fd: int, destination_dir_fd: int) -> None:
        self._before_change(_resolve(source, source_dir_fd))  # Its content can now be changed under the new name.
        self._before_create(destination, destination_dir_fd)

    def _before_rename(self, source: Any, destination: Any, source_dir_fd: int, destination_dir_fd: int) -> None:
        old = _resolve(source, source_dir_fd, follow_symlink=False)
        new = _resolve(destination, destination_dir_fd, follow_symlink=False)
        if old is None or new is None:
            return
        if any(folder.is_relative_to(old) for folder in (self._journal.folder, *self._journal.backup_folders())):
            raise _holds_originals(old)
        if self._is_watched(old) or self._is_watched(new):
            with self._reporting_errors(old):
                self._journal.before_rename(old, new)

    def _is_watched(self, path: Path) -> bool:
        """Return whether `path` may hold the user's work. Raise if it is part of the journal itself."""
        if path.is_relative_to(self._journal.folder) or BACKUP_FOLDER_PREFIX in str(path):
            raise _holds_originals(path)
        if any(path.is_relative_to(folder) for folder in self._ignored_folders):
            return False
        return not any(name in _CACHE_FOLDER_NAMES or name.startswith("torchinductor_") for name in path.parts[:-1])

    @contextmanager
    def _reporting_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self._on_error is not None and os.getpid() == self._pid:
                message = f"Cannot keep the original of {path}, which the script was about to change: {error.strerror}."
                self._on_error(RunError(message))
            raise


def flush_open_files() -> None:
    """Write out what is buffered in this process's open files, since the worker exits without closing them."""
    buffered_types = (io.TextIOWrapper, gzip.GzipFile, io.BufferedWriter, io.BufferedRandom)
    # Not isinstance, which reads `__class__`: that runs the code of lazy proxy objects.
    for file in [item for item in gc.get_objects() if issubclass(type(item), buffered_types)]:
        with suppress(OSError, ValueError, RuntimeError):
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # Flushing a pipe could block.
                file.flush()


def _install_watcher(journal_folder: Path, script: Path) -> None:
    FileWatcher(journal_folder, script).install()


def _lanework_and_cache_folders(script: Path) -> list[Path]:
    """Return the folders whose files need no protection. One that holds the user's project is protected after all."""
    named = [Path(os.environ[name]) for name in _CACHE_VARIABLES if os.environ.get(name)]
    candidates = [folder.resolve() for folder in (folders.home(), *named)]
    return [folder for folder in candidates if not (script.is_relative_to(folder) or Path.cwd().is_relative_to(folder))]


def _holds_originals(path: Path) -> PermissionError:
    return PermissionError(errno.EACCES, "Lanework keeps the originals of the script's files here", str(path))


def _resolve(path: PathOrDescriptor, dir_fd: int | None = None, *, follow_symlink: bool = True) -> Path | None:
    """Return the absolute path that a system call would act on, or None for a device or a path that it would reject."""
    try:
        if isinstance(path, int):
            named = _path_of_descriptor(path)
            if not named.is_absolute():  # A pipe or a socket.
                return None
        elif dir_fd is not None and dir_fd >= 0:  # Audit events give "no dir_fd" as a negative number.
            named = _path_of_descriptor(dir_fd) / os.fsdecode(path)
        else:
            named = Path(os.fsdecode(path)).absolute()
        # /dev/stdout is a symlink that may lead to a regular file. /dev/shm holds ordinary files.
        if any(map(named.is_relative_to, ("/dev", "/proc", "/sys"))) and not named.is_relative_to("/dev/shm"):
            return None
        if follow_symlink or named.name in ("", ".."):
            resolved = Path(os.path.realpath(named))
        else:
            resolved = Path(os.path.realpath(named.parent), named.name)
        with suppress(FileNotFoundError):
            resolved.lstat()
    except (OSError, TypeError, ValueError):
        return None
    return resolved


def _path_of_descriptor(descriptor: int) -> Path:
    if sys.platform == "darwin":
        import fcntl

        return Path(os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")))
    return Path(f"/proc/self/fd/{descriptor}").readlink()
