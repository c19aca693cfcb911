"""The label of each setting's control in the sidebar, so that a page can name the control instead of a flag."""

import re

CONTROL_LABELS = {
    "accumulate": "Micro-batches",
    "batch": "Batch",
    "budget": "auto's search budget (s)",
    "data": "Data",
    "deterministic": "Deterministic",
    "device": "Device",
    "fragments": "Fragments",
    "fuse": "Fuse kernels",
    "in_flight": "Micro-batches in flight",
    "input_shape": "Input shape",
    "lanes": "Streams",
    "lr": "Learning rate",
    "optimizer": "Optimizer",
    "parts": "Parts",
    "precision": "Precision",
    "save_weights": "Save weights as",
    "schedules": "Schedules to compare with serial",
    "seed": "Seed",
    "sm_share": "Stream 0's share of the SMs",
    "steps": "Steps",
    "trimmed": "Trimmed",
    "weight_decay": "Weight decay",
    "weights": "Initial weights",
    "workers": "Workers",
    "workspace": "Workspace (MiB)",
}
_FLAG = re.compile(r"(?<![\w-])--([a-z][a-z-]*[a-z])(?![\w-])")
_QUOTED_CODE = re.compile(r"(`[^`]*`|^  .*$)", re.MULTILINE)


def naming_controls(text: str) -> str:
    """Replace each flag in a message with its control's label. Code, in backticks or indented, stays as it is."""

    def control(flag: re.Match[str]) -> str:
        label = CONTROL_LABELS.get(flag[1].replace("-", "_"))
        return f"“{label}”" if label else flag[0]

    pieces = _QUOTED_CODE.split(text)
    return "".join(piece if _QUOTED_CODE.fullmatch(piece) else _FLAG.sub(control, piece) for piece in pieces)
