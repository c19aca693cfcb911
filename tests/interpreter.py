"""A process in which Triton interprets its kernels on the CPU. Triton chooses that at import, so pytest's own cannot.

Tests share one such process, because importing PyTorch and Inductor takes longer than most of them do.
"""

import gc
import multiprocessing
import os
import sys
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch


def in_interpreter(function, *args, **kwargs):
    """Call a module-level function in that process, and return its result or raise its error."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        return function(*args, **kwargs)
    pytest.importorskip("triton")
    home = os.environ["LANEWORK_HOME"]
    try:
        return _worker().submit(_call, function, args, kwargs, home).result()
    except BrokenProcessPool:  # A kernel that reads out of bounds can crash it. The next test gets a new one.
        _worker.cache_clear()
        raise


@contextmanager
def without_profiler():
    """`tests.loops.train` watches every Python call, which makes Inductor and the interpreter several times slower."""
    profiler = sys.getprofile()
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(profiler)


@cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (_cache_folder().name,))


@cache
def _cache_folder():
    """Inductor's code for the interpreter must not reach the cache that real runs use."""
    return tempfile.TemporaryDirectory()


def _call(function, args, kwargs, home):
    os.environ["LANEWORK_HOME"] = home
    try:
        with np.errstate(all="ignore"):  # A kernel also computes on the elements that it masks out.
            return function(*args, **kwargs)
    except pytest.fail.Exception as failure:  # It cannot be pickled.
        raise AssertionError(failure.msg) from failure


def _start(cache_folder):
    os.environ.update(
        TRITON_INTERPRET="1",
        TORCHINDUCTOR_CACHE_DIR=cache_folder,
        TORCHINDUCTOR_COMPILE_THREADS="1",
        CUDA_VISIBLE_DEVICES="",
    )
    gc.set_threshold(50_000)
    _compute_like_a_gpu()
    _launch_one_at_a_time()
    _speed_up()


def _compute_like_a_gpu():
    """Fix the interpreter's arithmetic: it rounds twice in an FMA, truncates to bf16, and multiplies bf16's bits."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    original_cast = InterpreterBuilder.cast_impl
    original_dot = InterpreterBuilder.create_dot
    original_binary_op = InterpreterBuilder.binary_op

    def from_bf16(handle):
        """NumPy has no bf16, so the interpreter keeps its bits in a uint16. They are the upper half of an fp32's."""
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def to_bf16(values):
        return TensorHandle(torch.tensor(values).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def cast(builder, source, dtype):
        source = from_bf16(source)
        return to_bf16(source.data) if dtype.scalar == tl.bfloat16 else original_cast(builder, source, dtype)

    def binary_op(builder, left, right, operator):
        result = original_binary_op(builder, from_bf16(left), from_bf16(right), operator)
        return to_bf16(result.data) if left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result

    def dot(builder, left, right, *options):
        return original_dot(builder, from_bf16(left), from_bf16(right), *options)

    InterpreterBuilder.cast_impl = cast
    InterpreterBuilder.binary_op = binary_op
    InterpreterBuilder.create_dot = dot
    InterpreterBuilder.create_fma = _fma_with_one_rounding
    InterpreterBuilder.get_bf16 = lambda builder, value: to_bf16([value])


def _fma_with_one_rounding(builder, x, y, z):
    """Triton's interpreter rounds the product too, which a GPU does not."""
    from triton.runtime.interpreter import TensorHandle

    return TensorHandle((x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)


def _launch_one_at_a_time():
    """The interpreter keeps the running program's id in a global, so two lanes must not be inside it at once.

    It parses a kernel before the first launch, and Python 3.11 can fail if two threads parse at once.
    """
    from triton.runtime.interpreter import GridExecutor, InterpretedFunction

    lock = threading.RLock()

    def locked(method):
        def call(*args, **kwargs):
            with lock, without_profiler():
                return method(*args, **kwargs)

        return call

    GridExecutor.__call__ = locked(GridExecutor.__call__)
    InterpretedFunction.rewrite = locked(InterpretedFunction.rewrite)


def _speed_up():
    """The interpreter would patch `triton.language` anew for each call, and run a custom reduction for each element."""
    from triton.runtime import interpreter

    patch_language = interpreter._patch_lang
    patched_modules = set()

    def patch_once(function):
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            patch_language(function)
        return interpreter._LangPatchScope()  # It is empty, so the end of a launch undoes nothing.

    def reduce_by_halves(reduction, inputs):
        inputs, axis = reduction.unravel(inputs, reduction.axis)

        def half(which):
            return [reduction.to_tensor(np.split(x.handle.data, 2, axis)[which], x.dtype) for x in inputs]

        while inputs[0].handle.data.shape[axis] > 1:  # A block's sizes are powers of two.
            combined = reduction.combine_fn.fn(*half(0), *half(1))
            inputs = combined if isinstance(combined, tuple) else (combined,)
        dropped = () if reduction.keep_dims else axis
        return [reduction.to_tensor(x.handle.data.squeeze(dropped), x.dtype) for x in inputs]

    interpreter._patch_lang = patch_once
    interpreter.ReduceOps.generic_reduce = reduce_by_halves
    # It would also test every integer operation for overflow, and then drop the answer, as it is not in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
