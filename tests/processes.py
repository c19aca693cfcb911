"""Runs a test's function in a process of its own, as each rank needs."""

import subprocess
import sys

# The collector would spend a quarter of the imports' time on PyTorch's objects, and visit them again at the exit.
_PROGRAM = """
import gc, runpy
gc.disable()
import torch._dynamo
function = runpy.run_path({file!r})[{name!r}]
gc.freeze()
gc.enable()
function(*{arguments!r})
"""


def start_call(function, *arguments):
    program = _PROGRAM.format(file=function.__code__.co_filename, name=function.__name__, arguments=arguments)
    return subprocess.Popen([sys.executable, "-c", program])
