"""Handles the script's own calls of `torch.compile`.

Compiled code rounds differently from eager code. So without `--fuse` it runs as the script wrote it, and no module is
replayed in it or around it. With `--fuse`, whatever calls a trained module, or is called by one, runs uncompiled, and
the module's fused replay stands in. The rest stays compiled, such as a frozen teacher or an optimizer's own function.
"""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch
from torch import nn

from ...capture.source_lines import Owner, current_source_lines, owner_of
from ...device.patches import intercept, intercepted_caller
from ...device.torch_private import hiding_from_dynamo, is_compile_wrapper, replace_compiler, wrapped_module
from ...errors import SourceLine
from .module_finder import ModuleFinder, is_trainable

Function = Callable[..., Any]


@dataclass
class CompileSite:
    """A line that calls `torch.compile`."""

    lines: tuple[SourceLine, ...]
    was_replaced: bool = False
    compiled_calls: int = 0  # With gradients enabled.
    compiled_passes: int = 0  # Those of them that were calls of a module with weights to train.


class ScriptCompiles:
    def __init__(self, finder: ModuleFinder, *, fuse: bool) -> None:
        self.sites: dict[tuple[SourceLine, ...], CompileSite] = {}
        self._finder = finder
        self._fuse = fuse
        self._installed = ExitStack()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            self._installed,
            intercept(torch, "compile", self._on_compile, all_threads=True),
            intercept(nn.Module, "compile", self._on_compile_in_place, all_threads=True),
            intercept(torch.export, "export", self._on_export, all_threads=True),
        ):
            yield

    def _on_export(self, export: Function, *args: Any, **kwargs: Any) -> Any:
        with self._finder.around_compiled_code():
            return export(*args, **kwargs)

    def _on_compile(self, compile: Function, model: Any = None, **options: Any) -> Any:
        owner = owner_of(intercepted_caller().f_code.co_filename)
        if owner not in (Owner.USER, Owner.LIBRARY):
            return compile(model, **options)
        # A library compiles a function of its own where that needs it, as FlexAttention does.
        wrap = partial(self._compile, partial(compile, **options), may_replace_functions=owner is Owner.USER)
        return wrap if model is None else wrap(model)

    def _on_compile_in_place(self, compile: Function, module: nn.Module, *args: Any, **options: Any) -> None:
        site = self._new_site()
        if self._fuse and is_trainable(module):
            site.was_replaced = True
            return

        def compile_function(compile: Function, function: Function, *args: Any, **options: Any) -> Function:
            return self._stand_in(function, compile(function, *args, **options), site, may_replace=False)

        with intercept(torch, "compile", compile_function):
            compile(module, *args, **options)

    def _compile(self, compile: Function, model: Any, *, may_replace_functions: bool) -> Any:
        compiled = compile(model)
        if compiled is model or isinstance(model, type):  # Compiling is turned off, or Dynamo has changed a class.
            return compiled
        site = self._new_site()
        if not isinstance(compiled, nn.Module):
            may_replace = may_replace_functions or wrapped_module(model) is not None
            return self._stand_in(model, compiled, site, may_replace=may_replace)
        if is_compile_wrapper(compiled):  # The wrapper stays, and with it the keys of the `state_dict`.
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
            replace_compiler(compiled, partial(_WrappingCompiler, wrap=partial(self._stand_in, site=site)))
        return compiled

    def _new_site(self) -> CompileSite:
        if not self.sites:  # Not earlier, since importing Dynamo takes seconds.
            self._installed.enter_context(hiding_from_dynamo("lanework.engine"))
        lines = current_source_lines()
        return self.sites.setdefault(lines, CompileSite(lines))

    def _stand_in(
        self, original: Function, compiled: Function, site: CompileSite, may_replace: bool = True
    ) -> Function:
        """Return the function that the script gets in place of `compiled`."""
        finder, module = self._finder, wrapped_module(original)
        is_replaced = None if self._fuse and may_replace else False  # None until a call has decided it.

        @wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_replaced
            if is_replaced is None and module is not None:
                is_replaced = is_trainable(module) or None  # It may be unfrozen later.
            elif is_replaced is None:
                finder.watch()
                calls_before = finder.trainable_calls
                result = original(*args, **kwargs)
                is_replaced = finder.is_inside_module or finder.trainable_calls > calls_before
                site.was_replaced |= is_replaced
                return result
            if is_replaced:
                site.was_replaced = True
                return original(*args, **kwargs)
            if torch.is_grad_enabled():
                site.compiled_calls += 1
                site.compiled_passes += module is not None and is_trainable(module)
            if not finder.is_watching:
                return compiled(*args, **kwargs)
            with finder.around_compiled_code():
                return compiled(*args, **kwargs)

        return call


@dataclass
class _WrappingCompiler:
    """Compiles a function as Dynamo's own object does, and wraps the result. A pickle holds only Dynamo's object."""

    compile: Function
    wrap: Callable[[Function, Function], Function]

    def __call__(self, function: Function) -> Function:
        return self.wrap(function, self.compile(function))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.compile, name)

    def __deepcopy__(self, _: object) -> "_WrappingCompiler":
        return self

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return copy.copy, (self.compile,)
