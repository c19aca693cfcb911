"""What kind of work a kernel does, and a name short enough to read, both from its full name."""

import re
from functools import lru_cache

_KINDS = {  # The first match wins.
    "communication": r"nccl|rccl",
    "optimizer": r"fused_?(sgd|adam)|multi_tensor|foreach",
    "copy or layout": r"memcpy|memset|copy|nhwcto|nchwto|addpadding|transpose|converttensor|^cat$|^clone$",
    "normalisation": r"norm|bn_fw|bn_bw|\blrn",
    "pooling": r"pool",
    "convolution": r"conv|fprop|dgrad|wgrad|winograd|cudnn|fft|implicit_gemm",
    "matrix product": r"gemm|gemv|nvjet|cutlass|cublas|cijk|attention|flash|fmha|^(add|b|badd)?b?mm$",
    "reduction": r"reduce|softmax|nll_loss|^(sum|mean)\b",
}
OTHER = "elementwise or other"
_FUNCTOR = re.compile(r"\b(\w*(?:Functor|_kernel_cuda|_kernel_impl|Ops)\w*|launch_\w+)")


@lru_cache(maxsize=4096)
def kind_of(name: str) -> str:
    lowered = name.lower()
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, lowered)), OTHER)


@lru_cache(maxsize=4096)
def short_name(name: str) -> str:
    """`void at::native::reduce_kernel<512, 1, ...>(...)` becomes `reduce_kernel`."""
    if not name.startswith("void ") and "::" not in name:
        return name[:80]
    plain = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    head, _, arguments = plain.partition("<")
    short = head.partition("(")[0].rpartition("::")[2]
    if short.startswith("Kernel"):  # CUTLASS puts the telling name in the template argument.
        return re.split(r"[<>,]", arguments)[0].rpartition("::")[2][:80] or short
    functor = _FUNCTOR.search(arguments) if "elementwise" in short else None
    return (f"{short} ({functor[1]})" if functor else short)[:80]
