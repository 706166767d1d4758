"""What a piece of code mentions, and whose code it is."""

import dis
import functools
import inspect
import sys
import types
from typing import Any, NamedTuple

from ..._base.owners import Owner, owner_of_file

_OWN_PACKAGES = frozenset({"gtrees", "jax", "jaxlib"})
_OF_GLOBALS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"})
_OF_ATTRIBUTES = frozenset(
    {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR", "IMPORT_FROM"}
)


class Names(NamedTuple):
    """The names in one code object, without those of the functions that it defines."""

    globals: frozenset[str]
    attributes: frozenset[str]
    """These include its strings, which may be passed to `getattr`."""
    pairs: frozenset[tuple[str, str]]
    """Each attribute with the name before its dot."""
    imports: frozenset[tuple[str, int]]
    """Each module with the number of dots before it."""


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> Names:
    variables, pairs, imports = set(), set(), set()
    attributes = {each for each in code.co_consts if isinstance(each, str) and each.isidentifier()}
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        if instruction.opname in _OF_GLOBALS:
            variables.add(instruction.argval)
        elif instruction.opname in _OF_ATTRIBUTES:
            attributes.add(instruction.argval)
            pairs.add((str(instructions[index - 1].argval), instruction.argval))
        elif instruction.opname == "IMPORT_NAME":
            imports.add((instruction.argval, instructions[index - 2].argval))
    return Names(frozenset(variables), frozenset(attributes), frozenset(pairs), frozenset(imports))


def package_of(module: Any) -> str:
    return str(module).partition(".")[0]


def is_own(module: Any) -> bool:
    """Whether the module of this name is part of JAX or gtrees."""
    return package_of(module) in _OWN_PACKAGES


def is_standard(module: Any) -> bool:
    return package_of(module) in sys.stdlib_module_names


def is_users_module(module: Any, home: str, file: str | None = None) -> bool:
    """Whether it is no installed library. `home` is the user's package, which may be installed."""
    if is_own(module):
        return False
    file = file or getattr(sys.modules.get(module), "__file__", None)
    if file is None:
        return not is_standard(module)
    return owner_of_file(file) is Owner.USER or (package_of(module) == home != "numpy")


def read_attribute(owner: Any, name: str) -> list[Any]:
    """The attribute in a list, which is empty if there is none. No `__getattr__` is run."""
    try:
        return [object.__getattribute__(owner, name)]
    except (AttributeError, ValueError):
        return []


def slots_of(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def code_owner(fun: Any) -> Any:
    """The function or class whose code a callable runs, behind partials and decorators."""
    while True:
        fun = inspect.unwrap(fun) if read_attribute(fun, "__wrapped__") else fun
        if isinstance(fun, functools.partial):
            fun = fun.func
        elif isinstance(fun, types.MethodType):
            fun = fun.__func__
        else:
            return fun if isinstance(fun, (types.FunctionType, type)) else type(fun)
