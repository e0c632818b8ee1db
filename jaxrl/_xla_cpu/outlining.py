"""Gathers runs of small operations into functions that XLA's CPU backend compiles as one kernel.

XLA does that itself for a very small loop, and marks the call with `xla_cpu_small_call`. Alone,
each fusion goes through a pipeline of its own, which takes longer than its machine code does.
"""

import collections
import math
from collections.abc import Iterator
from typing import Any

from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import func as _func
from jax.extend.mlir.dialects import stablehlo as hlo

func: Any = _func  # whose stubs lack its extensions


def _named(names: str) -> set[str]:
    return {f"stablehlo.{name}" for name in names.split()}


_ARITHMETIC = {"chlo.erf_inv", "chlo.square"} | _named(
    """abs add and atan2 bitcast_convert ceil clamp compare concatenate convert cosine divide
    dynamic_slice dynamic_update_slice exponential exponential_minus_one floor gather is_finite log
    log_plus_one map maximum minimum multiply negate not or pad power reduce remainder reverse
    round_nearest_afz round_nearest_even rsqrt select shift_left shift_right_arithmetic
    shift_right_logical sign sine sqrt subtract tanh xor"""
)
#: These fuse into whatever reads them, so each function gets a copy.
_VIEWS = _named("broadcast_in_dim constant iota reshape slice transpose")
_KNOWN = _ARITHMETIC | _VIEWS
_FREE = _named("constant reshape")  # even where they do not fuse
_UPDATE = "stablehlo.dynamic_update_slice"
_LOOP = "stablehlo.while"
_WITH_BLOCKS = {_LOOP, "sdy.manual_computation", "stablehlo.case"}

# In such a function, an operation that overwrites its operand is not vectorised.
_SMALL = 512  # numbers
_LARGE = 2**16  # where that does not matter: outside all loops, and in physics
_LONG = 1500  # operations in a block, which with short last axes are the mark of physics
_SHORT = 32
_LARGEST_SUM = 2048  # XLA gives larger ones to a library, which such a function cannot call


def outline(module: Any) -> None:
    """Changes a lowered program in place."""
    with module.context, ir.Location.unknown():
        functions = ir.SymbolTable(module.operation)
        main = functions["main"].regions[0].blocks[0]
        _inline(main, functions)
        _run("symbol-dce,canonicalize,cse", module)  # XLA will not look across the new calls
        _prepare(main)
        _outline_block(module, main, is_repeated=False)
        _run("canonicalize", module)  # which removes the originals


def _run(passes: str, module: Any) -> None:
    manager = passmanager.PassManager.parse(f"builtin.module({passes})")
    manager.enable_verifier(False)  # as XLA verifies the result
    manager.run(module.operation)


def _inline(block: Any, functions: Any) -> None:
    """MLIR's own pass does nothing in JAX's context."""
    for each in list(block.operations):
        name = each.operation.name
        if name == "func.call" and "mhlo.frontend_attributes" not in each.attributes:
            callee = functions[each.callee.value]
            _inline(callee.entry_block, functions)
            copy = callee.clone(ir.InsertionPoint(each))
            for argument, value in zip(copy.arguments, each.operands, strict=True):
                argument.replace_all_uses_with(value)
            *operations, end = copy.entry_block.operations
            for operation in operations:
                operation.move_before(each)
            for result, value in zip(each.results, end.operands, strict=True):
                result.replace_all_uses_with(value)
            copy.erase()
            each.erase()
        elif name in _WITH_BLOCKS:
            for region in each.regions:
                _inline(region.blocks[0], functions)


def _prepare(block: Any) -> None:
    for each in _operations(block):
        for region in each.regions:
            if each.name in _WITH_BLOCKS:
                _prepare(region.blocks[0])
            else:
                for inner in _operations(region.blocks[0]):
                    _take_in_constants(inner, each)
        if each.name == _LOOP:
            _hoist(each)


def _hoist(loop: Any) -> None:
    """Moves out the small operations that give the same at each turn, as XLA then cannot."""
    body = loop.regions[1].blocks[0]
    *operations, end = _operations(body)
    carried = zip(body.arguments, end.operands, loop.operands, strict=True)
    outside = {argument: first for argument, after, first in carried if argument == after}
    varying = set(body.arguments) - outside.keys()
    for each in operations:
        is_view = each.name in _VIEWS
        is_fixed = each.name in _KNOWN and varying.isdisjoint(each.operands)
        if not (is_fixed and (is_view or _is_small(each, is_repeated=True, is_long=False))):
            varying.update(each.results)
            continue
        with ir.InsertionPoint(loop):
            _copy(each, outside)
        if not is_view:
            for value in each.results:
                value.replace_all_uses_with(outside.pop(value))
            each.erase()


def _operations(block: Any) -> list[Any]:
    return [each.operation for each in block.operations]


def _copy(operation: Any, copies: dict[Any, Any]) -> None:
    """The copy reads the `copies` of its operands, where there are any, and adds its results."""
    new = operation.clone()
    for i, value in enumerate(operation.operands):
        new.operands[i] = copies.get(value, value)
    copies.update(zip(operation.results, new.results, strict=True))


def _outline_block(module: Any, block: Any, is_repeated: bool) -> None:
    *operations, end = _operations(block)
    for each in operations:
        for region in each.regions if each.name in _WITH_BLOCKS else ():
            _outline_block(module, region.blocks[0], is_repeated or each.name == _LOOP)
    levels, small = _levels(operations, end, is_repeated)
    needed = set(end.operands)  # by a later function, or by what stays in this block
    for level in levels:
        for each in level:
            each.move_before(end)
            end = each
            if each not in small and (each.name not in _VIEWS or each.result in needed):
                needed.update(_reads(each))
        if members := [each for each in reversed(level) if each in small]:
            end = _call(module, members, needed, end)


def _levels(operations: list[Any], end: Any, is_repeated: bool) -> tuple[list[list[Any]], set[Any]]:
    """The operations from last to first, with the small ones on every other level, and those.

    Each is as late as it can be, which keeps it with its readers.
    """
    depths: dict[Any, int] = collections.defaultdict(int)
    levels: list[list[Any]] = []
    small = set()
    stored = set(end.operands)
    for each in reversed(operations):
        name = each.name
        depth = max((depths[value] for value in each.results), default=0)
        is_view = name in _VIEWS
        is_work = name in _ARITHMETIC or (is_view and name not in _FREE and each.result in stored)
        if is_work and _is_small(each, is_repeated, len(operations) >= _LONG):
            small.add(each)
            depth += depth % 2 == 0
        elif not is_view:
            depth += depth % 2 == 1
        for value in _reads(each):
            depths[value] = max(depths[value], depth)
        if name in _WITH_BLOCKS or (name in _FREE and each.result in stored):
            stored.update(_reads(each))
        levels += [[] for _ in range(depth + 1 - len(levels))]
        levels[depth].append(each)
    return levels, small


def _is_small(operation: Any, is_repeated: bool, is_long: bool) -> bool:
    inner = (each for region in operation.regions for each in _operations(region.blocks[0])[:-1])
    if not all(each.name in _KNOWN and not each.regions for each in inner):
        return False
    if not all(_is_plain(value.type) for value in (*operation.operands, *operation.results)):
        return False
    is_sum = operation.name == "stablehlo.reduce"
    value = operation.operands[0] if is_sum else operation.results[0]
    value = operation.operands[1] if operation.name == _UPDATE else value
    if (size := _size(value)) <= _SMALL:
        return True
    is_physics = is_long and value.type.shape[-1] < _SHORT
    return (is_physics or not is_repeated) and size <= (_LARGEST_SUM if is_sum else _LARGE)


def _is_plain(kind: Any) -> bool:
    """XLA rewrites empty arrays and narrow floats, together with all that is around them."""
    return 0 not in kind.shape and not (_is_float(kind) and kind.element_type.width < 32)


def _is_float(kind: Any) -> bool:
    return isinstance(kind.element_type, ir.FloatType)


def _reads(operation: Any) -> Iterator[Any]:
    """A region may use values from around it."""
    yield from operation.operands
    for region in operation.regions:
        for each in region.blocks[0].operations:
            yield from _reads(each.operation)


def _call(module: Any, members: list[Any], needed: set[Any], before: Any) -> Any:
    """Calls a new function, for the results of `members` that are `needed`, and adds its inputs.

    Returns the first of the new operations. XLA aborts at a parameter that is left unused. So a
    barrier keeps it from putting a constant in place of one, and any that its simplifier might drop
    is handed back. For an array that is updated in place, that takes a copy.
    """
    operations, inputs = _with_their_views(members)
    outputs = [value for each in members for value in each.results if value in needed]
    read = _surely_read(operations, outputs)
    returned = outputs + [value for value in inputs if value not in read]
    name = f"small_{len(module.body.operations)}"
    kind = [x.type for x in inputs], [x.type for x in returned]
    function = func.FuncOp(name, kind, visibility="private", ip=ir.InsertionPoint(module.body))
    with ir.InsertionPoint(function.add_entry_block()):
        copies = dict(zip(inputs, function.arguments, strict=True))
        for each in operations:
            _copy(each, copies)
        func.ReturnOp([copies[value] for value in returned])
    with ir.InsertionPoint(before):
        barrier = hlo.OptimizationBarrierOp(inputs) if inputs else None
        call = func.CallOp(function, list(barrier.results if barrier else ()))
    marks = {"xla_cpu_small_call": "true", "inlineable": "false"}
    call.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(
        {key: ir.StringAttr.get(text) for key, text in marks.items()}
    )
    for value, result in zip(outputs, call.results, strict=False):
        value.replace_all_uses_with(result)
    needed.update(inputs)
    return barrier or call


def _surely_read(operations: list[Any], outputs: list[Any]) -> set[Any]:
    """The values that the outputs depend on, whatever is simplified."""
    unwritten = {value: _size(value) for value in outputs}  # how many of its numbers count
    for each in reversed(operations):
        if not (count := unwritten.get(each.results[0], 0)):
            continue
        if each.name == _UPDATE:
            unwritten[each.operands[0]] = max(count - _size(each.operands[1]), 0)
        elif each.name == "stablehlo.reshape":
            unwritten[each.operands[0]] = count
        elif each.name == "stablehlo.add" and _is_float(each.result.type):
            unwritten |= dict.fromkeys(each.operands, count)
    return {value for value, count in unwritten.items() if count}


def _made_by(value: Any) -> str | None:
    return value.owner.operation.name if isinstance(value, ir.OpResult) else None


def _size(value: Any) -> int:
    return math.prod(value.type.shape)


def _with_their_views(members: list[Any]) -> tuple[list[Any], list[Any]]:
    """The operations of a function, in order, and the values that it is to be given."""
    operations = []
    inputs = []
    known = set()

    def add(operation: Any) -> None:
        for value in operation.operands:
            if value in known:
                continue
            if _made_by(value) in _VIEWS:
                add(value.owner.operation)
            else:
                inputs.append(value)
                known.add(value)
        operations.append(operation)
        known.update(operation.results)

    for each in members:
        add(each)
    return operations, inputs


def _take_in_constants(operation: Any, owner: Any) -> None:
    """The body of a `reduce` or a `map` must have its own, but the passes have moved them out."""
    for i, value in enumerate(operation.operands):
        if isinstance(value, ir.OpResult) and value.owner.operation.parent != owner:
            new = value.owner.operation.clone(ir.InsertionPoint(operation)).operation
            operation.operands[i] = new.results[value.result_number]
            _take_in_constants(new, owner)
