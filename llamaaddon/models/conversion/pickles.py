"""Reads the part of Python's pickle format that `torch.save` uses, in time and memory linear in its size.

`pickle.Unpickler` cannot promise that: a few bytes make it allocate gigabytes, or hash a tuple for ever.
"""

import pickletools
from collections.abc import Callable
from pickle import UnpicklingError
from typing import Any

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES"),
}
_LONGEST_NAME = 1000
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_OPERANDS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}  # the others go back to a mark


def unpickle(data: bytes, find: Callable[[str, str], Any], persistent: Callable[[Any], Any]) -> Any:
    """`find` resolves a module and a name. A function that it returns is given one tuple of arguments.

    Raises `UnpicklingError` for damage. Objects' attributes are dropped.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def operands(name: str) -> list[Any]:
        start = len(stack) - _OPERANDS[name] if name in _OPERANDS else marks.pop()
        taken, stack[start:] = stack[start:], []
        return taken

    try:
        for name, argument in _operations(data):
            if name in _LITERALS:
                stack.append(argument)
            elif name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            elif name in ("EMPTY_LIST", "EMPTY_DICT"):
                stack.append([] if name == "EMPTY_LIST" else {})
            elif name == "MARK":
                marks.append(len(stack))
            elif name.endswith("PUT") or name == "MEMOIZE":
                memo[str(len(memo) if argument is None else argument)] = stack[-1]  # integers can collide
            elif name.endswith("GET"):
                stack.append(memo[str(argument)])
            elif name.startswith("TUPLE"):
                stack.append(tuple(operands(name)))
            elif name.startswith("APPEND"):
                items = operands(name)
                list.extend(stack[-1], items)
            elif name.startswith("SETITEM"):
                items = operands(name)
                dict.update(stack[-1], {_key(items[at]): items[at + 1] for at in range(0, len(items), 2)})
            elif name == "GLOBAL":
                stack.append(find(*argument.split(" ", 1)))
            elif name == "STACK_GLOBAL":
                stack[-2:] = [find(_key(stack[-2]), _key(stack[-1]))]
            elif name == "REDUCE":
                stack[-2:] = [stack[-2](stack[-1])]
            elif name == "BINPERSID":
                stack[-1] = persistent(stack[-1])
            elif name == "BUILD":
                stack.pop()
            elif name not in ("PROTO", "FRAME", "STOP"):
                raise UnpicklingError(f"the pickle has the instruction {name}")
        return stack[-1]
    except (LookupError, TypeError) as error:
        raise UnpicklingError("the pickle's instructions do not fit together") from error


def _operations(data: bytes) -> list[tuple[str, Any]]:
    try:
        return [(operation.name, argument) for operation, argument, _ in pickletools.genops(data)]
    except ValueError as error:
        raise UnpicklingError(f"{error!s:.100}") from error


def _key(value: object) -> str:
    if not isinstance(value, (str, int)):
        raise UnpicklingError(f"the pickle has a {type(value).__name__} for a name")
    if (len(value) if isinstance(value, str) else value.bit_length()) > _LONGEST_NAME:
        raise UnpicklingError(f"the pickle has a name of more than {_LONGEST_NAME} characters")
    return str(value)
