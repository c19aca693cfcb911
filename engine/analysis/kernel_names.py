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
_MANGLED = re.compile(r"(?:^|(?<=_))_Z[NL]?(?=\d)")  # The CUDA compiler may put a prefix of its own before it.
_PIECE = re.compile(r"(\d+)|[ST][0-9A-Z]*_|L[a-z]n?\d+E|.")  # A name's length, a reference back, a number, or a mark.
_SCOPED_PREFIX = re.compile(r"^std::enable_if<.*?>::type ")


@lru_cache(maxsize=4096)
def kind_of(name: str) -> str:
    lowered = name.lower()
    if re.match("triton_(poi|red|per)_", lowered):  # Inductor also names the operators that such a kernel only serves.
        lowered = re.sub(r"convolution|attention|to_copy", "", lowered).replace("triton_red_", "reduce_")
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, lowered)), OTHER)


@lru_cache(maxsize=4096)
def demangled(name: str) -> str:
    """`_ZN7cutlass6KernelINS_4conv4GemmILi64EEEEEvT_` becomes `cutlass::Kernel<conv::Gemm, …>`.

    The profiler leaves a name mangled if it is too long for the C++ runtime's demangler, which refuses it here
    too. In full it would run to pages, so this reads the function's name and its first template argument only.
    """
    if not (found := _MANGLED.search(name)):
        return name
    parts: list[list[str]] = [[]]
    at = found.end()
    while (piece := _PIECE.match(name, at)) and len(parts) < 3:
        at = piece.end()
        if piece[1]:
            word, at = name[at : at + int(piece[1][:6])], at + int(piece[1][:6])
            parts[-1].append("(anonymous namespace)" if word.startswith("_GLOBAL__N") else word)
        elif piece[0] == "I":
            parts.append([])
        elif piece[0] == "E" or (piece[0].islower() and len(parts) == 1):
            break
    function, *arguments = ("::".join(words) for words in parts[:2])
    return f"{function}<{f'{arguments[0]}, ' if arguments[0] else ''}…>" if arguments else function


@lru_cache(maxsize=4096)
def short_name(name: str) -> str:
    """`void at::native::reduce_kernel<512, 1, ...>(...)` becomes `reduce_kernel`."""
    name = _SCOPED_PREFIX.sub("", demangled(name))
    if not name.startswith("void ") and "::" not in name:
        return re.sub(r"^(\w+)\(.*\)$", r"\1", name)[:80]  # NCCL's have arguments, and no return type.
    plain = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    head, _, arguments = plain.partition("<")
    *scopes, short = head.partition("(")[0].split("::")
    if short == "kernel" and scopes:
        short = f"{scopes[-1]}::{short}"
    if short.startswith("Kernel"):  # CUTLASS puts the telling name in the template argument.
        return re.split(r"[<>,]", arguments)[0].rpartition("::")[2][:80] or short
    functor = _FUNCTOR.search(arguments) if "elementwise" in short else None
    return (f"{short} ({functor[1]})" if functor else short)[:80]
