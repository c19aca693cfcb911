"""Joins a worker to torchrun's other ranks, notices when one of them dies, and lets them all leave together."""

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
_HEARTBEAT_TIMEOUT = timedelta(seconds=60)


class RankGroup:
    """This worker's membership of the process group.

    NCCL inside a CUDA graph waits forever for a dead rank, so the ranks also exchange a heartbeat over Gloo.
    """

    def __init__(self, device: str, on_rank_lost: Callable[[str], None]) -> None:
        try:
            gpu = _gpu_for_this_rank(device)
            if gpu:
                torch.cuda.set_device(gpu)
            dist.init_process_group("nccl" if gpu else "gloo", device_id=gpu)
            self._heartbeat_group: Any = dist.new_group(backend="gloo", timeout=_HEARTBEAT_TIMEOUT)
        except (RuntimeError, ValueError) as error:
            raise RunError(f"Cannot reach the other ranks: {first_line(error)}") from error
        self._on_rank_lost = on_rank_lost
        self._this_rank_done = threading.Event()
        self._heartbeat_ended = threading.Event()
        threading.Thread(target=self._exchange_heartbeats, daemon=True).start()

    def leave(self, timeout_s: float) -> None:
        """Wait for the other ranks to finish, since they would mistake an early exit for a crash."""
        self._this_rank_done.set()
        self._heartbeat_ended.wait(timeout_s)

    def _exchange_heartbeats(self) -> None:
        """Count the ranks that are still working, until there are none or one stops answering."""
        try:
            while True:
                working_ranks = torch.tensor(int(not self._this_rank_done.is_set()))
                dist.all_reduce(working_ranks, group=self._heartbeat_group)
                if not working_ranks:
                    return
                time.sleep(_HEARTBEAT_S)
        except RuntimeError:
            if not self._this_rank_done.is_set():
                self._on_rank_lost(ranks.LOST)
        finally:
            self._heartbeat_ended.set()


def _gpu_for_this_rank(device: str) -> torch.device | None:
    """Return this rank's GPU, or None to train on the CPU. Raise InputError if ranks would have to share a GPU."""
    if device == "cpu":
        return None
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device == "auto" and gpu_count == 0:
        return None
    names_one_gpu = ":" in device
    usable_gpus = min(gpu_count, 1) if names_one_gpu else gpu_count
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if local_ranks > usable_gpus:
        raise InputError(
            f"Each rank needs its own GPU, but this machine has {local_ranks} ranks and can give them {usable_gpus}. "
            "Start fewer ranks, or use --device cpu."
        )
    return torch.device(device if names_one_gpu else f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
