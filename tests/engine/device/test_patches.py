import builtins
import inspect
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import ModuleType

import pytest

from lanework.engine.device.patches import SharedContext, intercept, intercepted_caller, only_on_this_thread


@pytest.fixture
def module():
    module = ModuleType("example")
    module.echo = lambda value, suffix="": f"{value}{suffix}"
    return module


@pytest.fixture
def on_worker():
    """Call a function on a second thread, which is the same one each time."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


def tagging(tag):
    return lambda original, *args, **kwargs: f"{tag}({original(*args, **kwargs)})"


def test_only_the_installing_thread_reaches_the_handler(module, on_worker):
    with intercept(module, "echo", tagging("main")):
        assert module.echo("x", suffix="!") == "main(x!)"
        assert on_worker(module.echo, "x") == "x"


def test_all_threads_reach_the_handler_on_request(module, on_worker):
    with intercept(module, "echo", tagging("all"), all_threads=True):
        assert on_worker(module.echo, "x") == "all(x)"


def test_blocks_nest_and_an_error_restores_the_original(module):
    original = module.echo
    with pytest.raises(KeyError), intercept(module, "echo", tagging("outer")):
        with intercept(module, "echo", tagging("inner")):
            assert module.echo("x") == "inner(outer(x))"
        assert module.echo("x") == "outer(x)"
        raise KeyError
    assert module.echo is original


def test_the_first_thread_in_may_be_the_first_out(module, on_worker):
    original, worker_stack = module.echo, ExitStack()
    with intercept(module, "echo", tagging("main")):
        on_worker(worker_stack.enter_context, intercept(module, "echo", tagging("worker")))
        assert module.echo("x") == "main(x)"
    assert module.echo("x") == "x"
    assert on_worker(module.echo, "x") == "worker(x)"
    on_worker(worker_stack.close)
    assert module.echo is original


def test_many_threads_intercept_getattr_at_once():
    original, start = getattr, threading.Barrier(4)

    def work(name):
        seen = []

        def handler(real, holder, attribute, *default):
            seen.append(attribute)
            return real(holder, attribute, *default)

        start.wait()
        for _ in range(500):
            with intercept(builtins, "getattr", handler):
                getattr(sys, name, None)
        return [attribute for attribute in seen if attribute.startswith("thread")]

    names, interval = [f"thread{index}" for index in range(4)], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(work, names)) == [[name] * 500 for name in names]
    finally:
        sys.setswitchinterval(interval)
    assert builtins.getattr is original


class Base:
    def method(self, value):
        return value

    @staticmethod
    def static(value):
        return value

    @classmethod
    def on_class(cls, value):
        return value


class Child(Base):
    pass


@pytest.mark.parametrize("owner", [Base, Child])
@pytest.mark.parametrize("name", ["method", "static", "on_class"])
def test_each_kind_of_method_keeps_its_binding_and_is_restored(owner, name):
    before, instance = dict(vars(owner)), Child()
    receiver = {"method": (instance,), "static": (), "on_class": (Child,)}[name]
    with intercept(owner, name, lambda original, *args: (args, original(*args))):
        assert getattr(instance, name)(1) == ((*receiver, 1), 1)
    assert dict(vars(owner)) == before


def test_an_inherited_method_sees_a_later_patch_of_its_base():
    with intercept(Child, "method", tagging("child")), intercept(Base, "method", tagging("base")):
        assert Child().method("x") == "child(base(x))"


def test_one_instance_can_be_intercepted():
    instance = Base()
    with intercept(instance, "method", tagging("this")):
        assert (instance.method("x"), Base().method("x")) == ("this(x)", "x")
    assert not vars(instance)


def test_a_replacement_made_by_other_code_is_kept(module):
    with intercept(module, "echo", tagging("main")):
        dispatcher = module.echo
        module.echo = lambda value: dispatcher(value).upper()
    assert module.echo("x") == "X"


def test_nested_handlers_find_the_same_caller(module):
    callers = []

    def handler(original, value):
        callers.append(intercepted_caller())
        return original(value)

    with intercept(module, "echo", handler), intercept(module, "echo", handler):
        module.echo("x")
    assert callers == [inspect.currentframe()] * 2


def test_a_hook_ignores_other_threads(on_worker):
    hook = only_on_this_thread(lambda value: value)
    assert (hook(1), on_worker(hook, 1)) == (1, None)


def test_a_shared_context_lasts_until_the_last_thread_leaves(on_worker):
    events = []

    @contextmanager
    def logged():
        events.append("enter")
        yield
        events.append("exit")

    shared, worker_stack = SharedContext(logged), ExitStack()
    with shared:
        on_worker(worker_stack.enter_context, shared)
    assert events == ["enter"]
    on_worker(worker_stack.close)
    assert events == ["enter", "exit"]
