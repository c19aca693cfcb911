"""Derive from a kernel's name what kind of work it does, and a name that is short enough to read."""

import re
from enum import StrEnum
from functools import lru_cache

_KIND_PATTERNS = {  # The first match wins.
    "optimizer": r"fused_?(sgd|adam)|multi_tensor|foreach",
    "copy or layout": r"mem(cpy|set)|copy|nhwcto|nchwto|addpadding|transpose|tensortransform"
    r"|converttensor|^(cat|clone)$",
    "normalisation": r"norm(?!al_|al\b)|bn_fw|bn_bw|gammabeta|rowwisemoments|fusedparams|internalgradients|\blrn",
    "pooling": r"pool(?!ed)|adaptive_average",
    "convolution": r"conv|fprop|dgrad|wgrad|winograd|cudnn|fft|implicit_gemm",
    "matrix product": r"(?<!fb)gemm|gemv|nvjet|cutlass|cublas|cijk|attention|flash|fmha|^(add|b|badd)?b?mm$",
    "reduction": r"reduce|softmax|nll_loss|^(sum|mean)\b",
}
OTHER = "elementwise or other"
_MAX_SHORT_NAME = 80


class KernelKind(StrEnum):
    """The kinds by which two implementations of a step are compared. They are finer than those of `kind_of`."""

    MATRIX_PRODUCT = "matrix products"
    CONVOLUTION = "convolutions"
    ATTENTION = "attention"
    RECURRENT = "recurrent layers"
    NORMALISATION = "normalisation"
    POOLING = "pooling"
    SOFTMAX = "softmax and losses"
    OPTIMIZER = "optimizer"
    COPY = "copies and casts"
    UNFUSED_ELEMENTWISE = "unfused elementwise"
    OTHER_PYTORCH = "other PyTorch kernels"
    GENERATED = "other generated kernels"
    COMMUNICATION = "communication"
    OTHER = "other kernels"  # Mostly Lanework's own sums and activations.


_FINER_KINDS = {
    "optimizer": KernelKind.OPTIMIZER,
    "copy or layout": KernelKind.COPY,
    "normalisation": KernelKind.NORMALISATION,
    "pooling": KernelKind.POOLING,
    "convolution": KernelKind.CONVOLUTION,
    "matrix product": KernelKind.MATRIX_PRODUCT,
    "communication": KernelKind.COMMUNICATION,
}
_ATTENTION = re.compile(r"sdpa|flash|fmha|attention|compute_dot_do_o|convert_dq")
_RECURRENT = re.compile(r"(?<![a-z])(rnn|lstm|gru)|rnncell|elementwise_[fb]p\d")
_SOFTMAX = re.compile(r"softmax|nll_?loss|nllcriterion|cross_entropy|losses")
_PYTORCH = re.compile(r"at::native|at::cuda|at_cuda_detail|cub::|softmax_warp")

# The next two patterns are matched against the words of a function's name, as `_words_of` returns them.
_COMMUNICATION = re.compile(
    r"""\b(
        all\ ?reduce | all\ ?gather\ ?v? | reduce\ ?scatter | all\ ?(to|2)\ ?all\ ?v? | a\ 2\ a | send\ ?recv
        | msccl\w* | one\ ?ccl | nvshmem\w* | roc\ ?shmem\w*
        | \w+\ on\ stream\ kernel                               # NVSHMEM's collectives
        | deep\ ep | hybrid\ ep | ep\ (dispatch|combine)        # Expert parallelism: DeepEP and MoRI
        | cross\ device\ reduce | quick\ ?reduce                # vLLM, SGLang and AITER
        | symmetric\ memory | intra\ node\ comm | multimem      # PyTorch's symmetric memory
        | k?userbuffers | moe\ comm | ar\ fusion                # Transformer Engine and TensorRT-LLM
    )\b""",
    re.VERBOSE,
)
_LOCAL_WORK = re.compile(
    r"""\b(
        \w*gemm\w* | matmul                                     # A product with a collective fused into it
        | (block|warp|thread|cta)\ all\ ?reduce                 # A reduction among one GPU's threads
        | get\ dispatch\ layout                                 # DeepEP counts tokens before it sends any
    )\b""",
    re.VERBOSE,
)
_INDUCTOR_KERNEL = re.compile(r"triton_(poi|red|per|tem|for|spl)_")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")

_FUNCTOR = re.compile(r"\b(\w*(?:Functor|_kernel_cuda|_kernel_impl|Ops)\w*|launch_\w+)")
_MANGLED_START = re.compile(r"(?:^|(?<=_))_Z[NL]?(?=\d)")  # The CUDA compiler may put its own prefix before it.
# An identifier's length, a back-reference, a numeric literal, or any other single character.
_MANGLED_TOKEN = re.compile(r"(\d+)|[ST][0-9A-Z]*_|L[a-z]n?\d+E|.")
_ENABLE_IF_RETURN_TYPE = re.compile(r"^std::enable_if<.*?>::type ")


@lru_cache(maxsize=4096)
def kind_of(name: str) -> str:
    """Return the kind of work that a kernel does, such as "convolution" or "communication"."""
    if is_communication_kernel(name):
        return "communication"
    lowered = name.lower()
    if re.match("triton_(poi|red|per)_", lowered):
        # Inductor also names such a kernel after neighbouring operators, which run in kernels of their own.
        lowered = re.sub(r"convolution|attention|to_copy", "", lowered).replace("triton_red_", "reduce_")
    return next((kind for kind, pattern in _KIND_PATTERNS.items() if re.search(pattern, lowered)), OTHER)


@lru_cache(maxsize=4096)
def detailed_kind_of(name: str) -> KernelKind:
    """Return a GPU kernel's kind. A generated one that includes a normalisation, pooling or softmax counts as that."""
    lowered = demangled(name).lower()
    if re.match("triton_(?!tem_)", lowered):
        return _kind_of_generated(lowered)
    if _PYTORCH.search(_without_return_type(name).partition("<")[0]):
        return _kind_of_pytorch_kernel(name, lowered)
    if _ATTENTION.search(lowered):
        return KernelKind.ATTENTION
    if _RECURRENT.search(lowered):
        return KernelKind.RECURRENT
    if "cutlass::device_kernel" in lowered and "conv::" not in lowered:  # Its template arguments name copies too.
        return KernelKind.MATRIX_PRODUCT
    return _FINER_KINDS.get(kind_of(name), KernelKind.SOFTMAX if _SOFTMAX.search(lowered) else KernelKind.OTHER)


def _kind_of_generated(lowered: str) -> KernelKind:
    if re.search(r"_norm(_|$)", lowered):
        return KernelKind.NORMALISATION
    if "pool" in lowered:
        return KernelKind.POOLING
    return KernelKind.SOFTMAX if _SOFTMAX.search(lowered) else KernelKind.GENERATED


def _kind_of_pytorch_kernel(name: str, lowered: str) -> KernelKind:
    """PyTorch's template arguments hold words such as `convert` and `normal`, so most tests see only the short name."""
    short = short_name(name).lower()
    if re.match(r"(vectorized_|unrolled_)?elementwise_kernel(?!_for_multi)", short):
        return KernelKind.COPY if "copy_kernel" in lowered else KernelKind.UNFUSED_ELEMENTWISE
    if "multi_tensor_apply" in short:
        return KernelKind.COPY if re.search(r"copy(functor|<)", lowered) else KernelKind.OPTIMIZER
    if _RECURRENT.search(short):
        return KernelKind.RECURRENT
    if _SOFTMAX.search(short):
        return KernelKind.SOFTMAX
    if "batch_norm" in lowered:
        return KernelKind.NORMALISATION
    return _FINER_KINDS.get(kind_of(short), KernelKind.OTHER_PYTORCH)


@lru_cache(maxsize=4096)
def is_communication_kernel(name: str) -> bool:
    """Return whether a kernel or copy moves data between GPUs.

    Except for NCCL's, only the function's name and namespaces count: template arguments such as FlashAttention's
    `Allreduce<4>` describe work within one GPU.
    """
    if _INDUCTOR_KERNEL.match(name):
        return False  # It may be named after the collective whose input it prepares.
    if re.search(r"nccl|rccl|^memcpy ptop", name, re.IGNORECASE):
        return True
    words = _words_of(name)
    return bool(_COMMUNICATION.search(words)) and not _LOCAL_WORK.search(words)


def _words_of(name: str) -> str:
    """Split a function's qualified name: `void trt::oneShotAllReduce<4>()` gives "trt one shot all reduce"."""
    function = re.split(r"[<(]", _without_return_type(name))[0]
    return " ".join(_WORD.findall(function)).lower()


def _without_return_type(name: str) -> str:
    name = _ENABLE_IF_RETURN_TYPE.sub("", demangled(name))
    return name.removeprefix("void ").replace("(anonymous namespace)::", "")


@lru_cache(maxsize=4096)
def demangled(name: str) -> str:
    """Demangle a name in part: `_ZN7cutlass6KernelINS_4conv4GemmILi64EEEEEvT_` gives `cutlass::Kernel<conv::Gemm, …>`.

    The profiler leaves a name mangled if it is too long for the C++ runtime's demangler, which would refuse it here
    too. In full it would run to pages, so this reads only the function's name and its first template argument.
    """
    start = _MANGLED_START.search(name)
    if not start:
        return name
    levels: list[list[str]] = [[]]  # The identifiers at each depth of template nesting.
    position = start.end()
    while len(levels) < 3 and (token := _MANGLED_TOKEN.match(name, position)):
        position = token.end()
        if token[1]:
            length = int(token[1][:6])
            identifier = name[position : position + length]
            position += length
            levels[-1].append("(anonymous namespace)" if identifier.startswith("_GLOBAL__N") else identifier)
        elif token[0] == "I":
            levels.append([])
        elif token[0] == "E" or (token[0].islower() and len(levels) == 1):
            break
    function = "::".join(levels[0])
    if len(levels) == 1:
        return function
    first_argument = "::".join(levels[1])
    return f"{function}<{first_argument}, …>" if first_argument else f"{function}<…>"


@lru_cache(maxsize=4096)
def short_name(name: str) -> str:
    """Shorten a name: `void at::native::reduce_kernel<512, 1, ...>(...)` gives `reduce_kernel`."""
    readable = _ENABLE_IF_RETURN_TYPE.sub("", demangled(name))
    if not readable.startswith("void ") and "::" not in readable:
        # NCCL's names have arguments, but no return type.
        return re.sub(r"^(\w+)\(.*\)$", r"\1", readable)[:_MAX_SHORT_NAME]
    function, _, arguments = _without_return_type(name).partition("<")
    *namespaces, short = function.partition("(")[0].split("::")
    if short == "kernel" and namespaces:
        short = f"{namespaces[-1]}::{short}"
    if short.startswith("Kernel"):  # CUTLASS puts the informative name in the template argument.
        return re.split(r"[<>,]", arguments)[0].rpartition("::")[2][:_MAX_SHORT_NAME] or short
    if "elementwise" in short and (functor := _FUNCTOR.search(arguments)):
        short = f"{short} ({functor[1]})"
    return short[:_MAX_SHORT_NAME]
