"""Find the names in a Python file that may be its network, without running the file.

Lanework calls the chosen name. So a function is preselected only if its source shows that it builds a network and does
nothing else: a `main()` may well train for hours and overwrite checkpoints.
"""

import ast
from dataclasses import dataclass

# Calling anything under these names gives a network.
_NETWORK_PREFIXES = (
    "torch.nn.",
    "torchvision.models.",
    "timm.create_model",
    "timm.models.",
    "transformers.AutoModel",
    "lanework.engine.Workload",
)
_NOT_NETWORK_PREFIXES = ("torch.nn.functional.", "torch.nn.init.", "torch.nn.utils.", "torch.nn.Parameter")
# The other calls that a function may make and still count as only building a network.
_HARMLESS_PREFIXES = ("torch.nn.", "torch.manual_seed", "torch.rand", "torch.zeros", "torch.ones", "math.")
_HARMLESS_BUILTINS = {"dict", "enumerate", "int", "len", "list", "max", "min", "range", "tuple", "zip"}
_HARMLESS_METHODS = {"add_module", "append", "extend"}


@dataclass(frozen=True)
class NetworkCandidates:
    names: list[str]  # Everything that the user may choose, last in the file first.
    default: str | None  # The name to preselect, if one is evidently a network.


def find_networks(module: ast.Module) -> NetworkCandidates:
    """Return a file's candidates. The default is the last evident one, since a file tends to define its parts first."""
    scope = _FileScope(module)
    names: list[str] = []
    definitions: list[str] = []  # Evident networks, in three groups from the likeliest to the least likely.
    variables: list[str] = []
    classes_with_arguments: list[str] = []
    for statement in module.body:
        if isinstance(statement, ast.ClassDef) and statement.bases:
            names.append(statement.name)
            if scope.is_network_class(statement):
                scope.builders.add(statement.name)
                needs_arguments = _constructor_needs_arguments(statement)
                (classes_with_arguments if needs_arguments else definitions).append(statement.name)
        elif isinstance(statement, ast.FunctionDef):
            if scope.only_builds_network(statement):
                scope.builders.add(statement.name)
            if not _needs_arguments(statement):
                names.append(statement.name)
                if statement.name in scope.builders:
                    definitions.append(statement.name)
        elif isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Call):
            names += _assigned_names(statement)
            if scope.builds_network(statement.value):
                variables += _assigned_names(statement)
    evident = definitions or variables or classes_with_arguments
    return NetworkCandidates(names=list(dict.fromkeys(reversed(names))), default=evident[-1] if evident else None)


class _FileScope:
    """What a file's top-level names refer to."""

    def __init__(self, module: ast.Module) -> None:
        self.builders: set[str] = set()  # The file's own classes and functions that give a network.
        self._imports: dict[str, str] = {}  # From a local name to the full name, such as nn to torch.nn.
        for node in ast.walk(module):
            if isinstance(node, ast.Import):
                self._imports |= {alias.asname: alias.name for alias in node.names if alias.asname}
            elif isinstance(node, ast.ImportFrom):
                self._imports |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}

    def is_network_class(self, definition: ast.ClassDef) -> bool:
        if definition.name.endswith("Loss"):
            return False
        forward = _method(definition, "forward")
        # The `forward` of an autograd Function is a static method.
        has_forward = forward is not None and [argument.arg for argument in forward.args.args[:1]] == ["self"]
        return has_forward or any(self._is_builder(base) for base in definition.bases)

    def builds_network(self, expression: ast.expr | None) -> bool:
        return isinstance(expression, ast.Call) and self._is_builder(expression.func)

    def only_builds_network(self, function: ast.FunctionDef) -> bool:
        """Return whether a function always returns a network that it has built, and calls nothing else of note."""
        if function.name == "main" or function.decorator_list:
            return False
        nodes = [node for statement in function.body for node in ast.walk(statement)]
        if not all(self._is_harmless(node.func) for node in nodes if isinstance(node, ast.Call)):
            return False
        network_variables = set()
        for node in nodes:
            if isinstance(node, ast.Assign) and self.builds_network(node.value):
                network_variables.update(_assigned_names(node))
        returned = [node.value for node in nodes if isinstance(node, ast.Return)]
        return bool(returned) and all(
            self.builds_network(value) or (isinstance(value, ast.Name) and value.id in network_variables)
            for value in returned
        )

    def _is_builder(self, callee: ast.expr) -> bool:
        name = self._full_name(callee)
        if name in self.builders:
            return True
        is_excluded = name.startswith(_NOT_NETWORK_PREFIXES) or name.endswith("Loss")
        return name.startswith(_NETWORK_PREFIXES) and not is_excluded

    def _is_harmless(self, callee: ast.expr) -> bool:
        if isinstance(callee, ast.Attribute) and callee.attr in _HARMLESS_METHODS:
            return True
        name = self._full_name(callee)
        return self._is_builder(callee) or name in _HARMLESS_BUILTINS or name.startswith(_HARMLESS_PREFIXES)

    def _full_name(self, expression: ast.expr) -> str:
        """Return a dotted name with its import resolved. For any other expression, the name matches nothing."""
        if isinstance(expression, ast.Attribute):
            return f"{self._full_name(expression.value)}.{expression.attr}"
        if isinstance(expression, ast.Name):
            return self._imports.get(expression.id, expression.id)
        return "?"


def _assigned_names(assignment: ast.Assign) -> list[str]:
    return [target.id for target in assignment.targets if isinstance(target, ast.Name)]


def _method(definition: ast.ClassDef, name: str) -> ast.FunctionDef | None:
    return next((node for node in definition.body if isinstance(node, ast.FunctionDef) and node.name == name), None)


def _constructor_needs_arguments(definition: ast.ClassDef) -> bool:
    constructor = _method(definition, "__init__")
    return constructor is not None and _needs_arguments(constructor, bound=1)


def _needs_arguments(function: ast.FunctionDef, bound: int = 0) -> bool:
    """Return whether a function has a parameter without a default, apart from the first `bound` (such as `self`)."""
    arguments = function.args
    required = len(arguments.posonlyargs) + len(arguments.args) - len(arguments.defaults)
    return required > bound or any(default is None for default in arguments.kw_defaults)
