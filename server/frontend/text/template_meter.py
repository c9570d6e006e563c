"""Renders a chat template in this process, for as long as the render is certain to be cheap.

Python cannot interrupt one long operation, such as `9**(9**9)`. So only operations whose cost is
known in advance run here, and each is charged to a budget. Any other operation, or an exhausted
budget, raises `OverBudgetError`. `ChatTemplate` then renders in a process that it can kill.
"""

import gc
import time
from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from functools import partial
from types import BuiltinMethodType
from typing import Any

from jinja2 import Template, Undefined, nodes, pass_context
from jinja2.runtime import Context, Macro
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from server.frontend.text.template_environment import ChatEnvironment, raise_exception, strftime_now

_METER = " meter"  # The space keeps a template from naming this variable.
_MAX_SOURCE_CHARS = 2**16
_MAX_DEPTH = 32
_ITEM_SIZE = 32  # the charge for one item of a list or a dict, in characters
_SCALARS = (float, Undefined)
_COLLECTIONS = (list, tuple, range, ItemsView, KeysView, ValuesView)

# These take constant time, or one scan of their subject, and build nothing.
_FREE_FILTERS = {"length", "count", "default", "d", "first", "last", "items"}
_FREE_METHODS = {"get", "items", "keys", "values", "startswith", "endswith"}
# These cost at most the size of their subject times the size of their arguments.
_TEXT_FILTERS = {
    *("tojson", "string", "safe", "trim", "lower", "upper", "capitalize", "title", "replace"),
    *("indent", "int", "float", "abs"),
}
_ITEM_FILTERS = {
    *("list", "join", "map", "select", "reject", "selectattr", "rejectattr", "reverse", "sort"),
    *("dictsort", "min", "max"),
}
_TEXT_METHODS = {
    *("strip", "lstrip", "rstrip", "split", "rsplit", "splitlines", "partition", "rpartition"),
    *("replace", "join", "lower", "upper", "capitalize", "title", "find", "rfind", "count"),
    *("removeprefix", "removesuffix"),
}
_FREE_TESTS = {
    *("defined", "undefined", "none", "boolean", "true", "false", "integer", "float", "number"),
    *("string", "mapping", "sequence", "iterable", "callable", "sameas"),
}
_MODULO_TESTS = {"odd", "even", "divisibleby"}  # On a string, `%` formats, to any width.


class OverBudgetError(Exception):
    pass


class _Meter:
    """The budget of one render: a size in characters, and seconds of the thread's CPU time."""

    def __init__(self, size: int, seconds: float) -> None:
        self._size_left = size
        self._seconds = seconds
        self._check_at = time.monotonic() + seconds
        self._cpu_deadline = time.thread_time() + seconds
        self._collections_at_start = _full_collections()

    def spend(self, size: int) -> None:
        self._size_left -= size
        if self._size_left < 0:
            raise OverBudgetError
        if time.monotonic() > self._check_at:  # The CPU clock is much slower to read.
            self._check_cpu_time()

    def _check_cpu_time(self) -> None:
        # A full garbage collection runs on whichever thread triggers it, and can take longer than
        # the whole budget. That is not the template's cost, so restart the clock, but only once.
        if self._seconds and _full_collections() > self._collections_at_start:
            self._cpu_deadline, self._seconds = time.thread_time() + self._seconds, 0
        if (seconds_left := self._cpu_deadline - time.thread_time()) < 0:
            raise OverBudgetError
        self._check_at = time.monotonic() + seconds_left

    def charge(self, value: object, depth: int = 0) -> int:
        """Spend the size that `value` has when it is written out in full, and return that size."""
        if isinstance(value, str):
            self.spend(len(value))
            return len(value)
        if value is None or isinstance(value, _SCALARS) or _is_small_int(value):
            self.spend(_ITEM_SIZE)
            return _ITEM_SIZE
        items = value.items() if isinstance(value, dict) else value
        if depth >= _MAX_DEPTH or not isinstance(items, _COLLECTIONS):
            raise OverBudgetError
        self.spend(_ITEM_SIZE * (1 + len(items)))
        text_size = nested_size = 0
        for item in items:
            if isinstance(item, str):  # A call for each string would cost more than the render.
                text_size += len(item)
            else:
                nested_size += self.charge(item, depth + 1)
        self.spend(text_size)
        return _ITEM_SIZE * len(items) + text_size + nested_size

    def charge_call(self, subject: object, args: Any, kwargs: Mapping[str, object]) -> None:
        size = 1 + self.charge(subject)
        for argument in (*args, *kwargs.values()):
            # A number may be a width or a count.
            self.spend(size * (abs(argument) if type(argument) is int else self.charge(argument)))


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])


def _is_small_int(value: object) -> bool:
    return isinstance(value, int) and value.bit_length() <= 64


class MeteredTemplate:
    def __init__(self, source: str) -> None:
        self._template: Template | None = None
        if len(source) <= _MAX_SOURCE_CHARS:  # Compiling a larger source is too slow for here.
            environment = _MeteredEnvironment()
            tree = _AddCharges().visit(environment.parse(source))
            self._template = environment.from_string(tree.set_environment(environment))

    def render(self, variables: Mapping[str, object], *, size: int, seconds: float) -> str:
        """Render within a budget of `size` characters, read or built, and `seconds` of CPU time."""
        if self._template is None:
            raise OverBudgetError
        return self._template.render({**variables, _METER: _Meter(size, seconds)})


class _AddCharges(NodeTransformer):
    """Wraps a charge around every node with which a template can repeat, build or print."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        if isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock):
            literals = node.find_all((nodes.TemplateData, nodes.Const))
            size = sum(len(str(getattr(literal, literal.fields[0]))) for literal in literals)
            super().generic_visit(node)
            charge = _with_filter(" spend", nodes.Const(None), nodes.Const(size))
            node.body.insert(0, nodes.ExprStmt(charge))
            if isinstance(node, nodes.For) and isinstance(node.test, nodes.Expr):
                node.test = _with_filter(" spend", node.test)
            return node
        super().generic_visit(node)
        if isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_with_charge(child) for child in node.nodes]
        elif isinstance(node, nodes.Add):
            node.left, node.right = _with_charge(node.left), _with_charge(node.right)
        elif isinstance(node, nodes.Compare):
            return _with_filter(" spend", node)
        elif isinstance(node, nodes.List | nodes.Dict) or (
            isinstance(node, nodes.Tuple) and node.ctx == "load"
        ):
            return _with_charge(node)
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            return _with_filter(" copy", node)
        return node


def _with_filter(name: str, node: nodes.Expr, *args: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(node, name, list(args), [], None, None, lineno=node.lineno or 1)


def _with_charge(node: nodes.Expr) -> nodes.Expr:
    # A literal is charged by its loop or macro, and a sum is charged for its terms.
    is_paid = isinstance(node, nodes.TemplateData | nodes.Const | nodes.Add | nodes.Concat)
    return node if is_paid else _with_filter(" charge", node)


class _OpaqueNamespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # Nested namespaces could make an error message of any length.


class _MeteredEnvironment(ChatEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self) -> None:
        super().__init__()
        plain = ChatEnvironment()
        for name in self.filters.keys() - _FREE_FILTERS:
            self.filters[name] = pass_context(partial(_call_filter, plain, name))
        for name in self.tests.keys() - _FREE_TESTS:
            test: Any = partial(_call_test, plain, name)
            self.tests[name] = pass_context(test)
        self.filters.update({" spend": _spend, " charge": _charge, " copy": _copy})
        self.globals["namespace"] = _OpaqueNamespace

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "*" and isinstance(left, str) and isinstance(right, int):
            context[_METER].spend(len(left) * max(right, 0))
        elif operator == "**" or not (_is_small_int(left) and _is_small_int(right)):
            raise OverBudgetError
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        meter: _Meter = context[_METER]
        meter.spend(len(args))
        template_kwargs = {key: value for key, value in kwargs.items() if not key.endswith("_vars")}
        if isinstance(function, BuiltinMethodType) and isinstance(function.__self__, str | dict):
            if function.__name__ in _TEXT_METHODS:
                meter.charge_call(function.__self__, args, template_kwargs)
            elif function.__name__ not in _FREE_METHODS:
                raise OverBudgetError
        elif function is raise_exception or function is strftime_now:
            meter.charge_call("", args, template_kwargs)
        elif isinstance(function, Macro):
            if function.catch_varargs or function.catch_kwargs:  # These build uncharged tuples.
                raise OverBudgetError
        elif function is not _OpaqueNamespace and function is not self.globals["range"]:
            raise OverBudgetError
        return super().call(context, function, *args, **kwargs)


# Every filter and test below takes the context, which stops Jinja from calling it at compile time.


def _call_filter(
    plain: ChatEnvironment, name: str, context: Context, subject: Any, /, *args: Any, **kwargs: Any
) -> Any:
    meter: _Meter = context[_METER]
    if name in _ITEM_FILTERS:
        if isinstance(subject, Iterator):  # Another item filter made it, and was charged.
            subject = list(subject)
        elif isinstance(subject, str):
            meter.spend(_ITEM_SIZE * len(subject))
    elif name not in _TEXT_FILTERS:
        raise OverBudgetError
    meter.charge_call(subject, args, kwargs)
    return plain.call_filter(name, subject, args, kwargs, context)


def _call_test(
    plain: ChatEnvironment, name: str, context: Context, subject: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if name in _MODULO_TESTS and isinstance(subject, str):
        raise OverBudgetError
    context[_METER].charge(subject)
    return plain.call_test(name, subject, args, kwargs, context)


@pass_context
def _spend(context: Context, value: object, size: int = 0) -> object:
    context.parent[_METER].spend(size)  # A size of 0 still checks the clock.
    return value


@pass_context
def _charge(context: Context, value: object) -> object:
    context.parent[_METER].charge(value)
    return value


@pass_context
def _copy(context: Context, value: Any) -> object:
    context.parent[_METER].spend(len(value))
    return value
