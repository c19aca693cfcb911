"""A worker's place among torchrun's ranks: joining them, noticing that one died, and leaving together."""

import os
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lanework.engine.device import ranks
from lanework.engine.errors import InputError, RunError, first_line

_HEARTBEAT_S = 0.5
_SILENCE = timedelta(seconds=60)


class RankGroup:
    """NCCL inside a CUDA graph waits for a dead rank for ever, so the ranks also keep a heartbeat over Gloo."""

    def __init__(self, device: str, on_rank_lost: Callable[[str], None]) -> None:
        try:
            if gpu := _own_gpu(device):
                torch.cuda.set_device(gpu)
            dist.init_process_group("nccl" if gpu else "gloo", device_id=gpu)
            self._heartbeat: Any = dist.new_group(backend="gloo", timeout=_SILENCE)
        except (RuntimeError, ValueError) as error:
            raise RunError(f"Cannot reach the other ranks: {first_line(error)}") from error
        self._on_rank_lost = on_rank_lost
        self._done, self._over = threading.Event(), threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    def leave(self, patience_s: float) -> None:
        """Wait for the others, who would otherwise take this rank's exit for its death."""
        self._done.set()
        self._over.wait(patience_s)

    def _beat(self) -> None:
        try:
            while True:
                working = torch.tensor(int(not self._done.is_set()))
                dist.all_reduce(working, group=self._heartbeat)
                if not working:
                    return
                time.sleep(_HEARTBEAT_S)
        except RuntimeError:
            if not self._done.is_set():
                self._on_rank_lost(ranks.LOST)
        finally:
            self._over.set()


def _own_gpu(device: str) -> torch.device | None:
    gpus = torch.cuda.device_count() if device != "cpu" and torch.cuda.is_available() else 0
    if device == "cpu" or (device == "auto" and not gpus):
        return None
    here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if here > gpus or (here > 1 and ":" in device):
        raise InputError(
            f"Each rank needs a GPU of its own, and this machine has {here} ranks for {1 if ':' in device else gpus}. "
            "Start fewer ranks, or use --device cpu."
        )
    return torch.device(device if ":" in device else f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
