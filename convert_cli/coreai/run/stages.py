"""Cuts a saved program into stages that run one after another, so that little of it is in memory at once.

A stage is the program with all other ops taken out. It also gives the values that the gate watches.
"""

import math
from collections.abc import Collection, Iterable

from convert_cli.coreai import internals, values
from convert_cli.coreai.internals import ir, ops
from convert_cli.coreai.program import DECODERS, Program, blob_name, producer
from convert_cli.coreai.values import Op, Value

_READ, _WRITE = "coreai.read_handle", "coreai.write_handle"
# A weight is still a weight after these.
LAYOUT_OPS = ("coreai.cast", "coreai.transpose")


def root(value: Value) -> Value | None:
    """The stored or decoded weight of which the value is a form."""
    if (op := producer(value)) is None:
        return None
    if op.name in LAYOUT_OPS:
        return root(op.operands[0])
    return value if op.name in DECODERS or blob_name(value) else None


def is_fixed(op: Op) -> bool:
    """Whether it belongs to no stage, and stays in each that needs it."""
    return op.name == "coreai.constant" or (len(op.results) == 1 and root(op.result) is not None)


def operands(op: Op) -> Iterable[Value]:
    return (operand for inner in values.walk(op) for operand in inner.operands)


def spans(program: Program, most_weights: int) -> list[range]:
    """The positions of each stage's ops."""
    starts, held = [0], set[Value]()
    for at, op in enumerate(program.ops):
        needed = set() if is_fixed(op) else set(filter(None, map(root, operands(op)))) - held
        if held and needed and sum(math.prod(weight.type.shape) for weight in held | needed) > most_weights:
            starts.append(at)
            held = set()
        held |= needed
    return [range(*ends) for ends in zip(starts, [*starts[1:], len(program.ops)], strict=True)]


def weights_of(program: Program, span: range) -> list[Value]:
    used = (operand for at in span if not is_fixed(program.ops[at]) for operand in operands(program.ops[at]))
    return list(dict.fromkeys(filter(None, map(root, used))))


def cut(program: Program, span: range, wanted: Collection[str]) -> None:
    """Leaves the ops of `span`. It takes earlier values by name, and gives those that are used later or `wanted`."""
    names, function = program.names, program.function
    own = [program.ops[at] for at in span if not is_fixed(program.ops[at])]
    used = {value: None for op in own for value in operands(op)}
    later = {value for op in program.ops[span.stop :] for value in operands(op)}
    # A state that is read only for a later stage is read there.
    own = [
        op
        for op in own
        if op.name != _READ or op.results[0] in used or not _is_state(program, op.results[0], span.stop)
    ]
    made = {value: None for op in own for value in op.results}
    results = {name: value for name, value in program.results.items() if value in made and _is_tensor(value)}
    results |= {names[x]: x for x in made if x in later and _is_tensor(x) and not _is_state(program, x, span.stop)}
    results |= {names[x]: x for x in made if names[x] in wanted}

    attributes, tokens = list(function.arg_attrs), {}
    with ir.InsertionPoint.at_block_begin(function.entry_block):
        for value in (x for x in used if x in names and x not in made and not is_fixed(producer(x))):
            if not _is_tensor(value):
                stand_in = ops.create_token()
            elif _is_state(program, value, span.start):
                stand_in, tokens[value.owner.operands[0]] = ops.read_handle(value.owner.operands[0], ops.create_token())
            else:
                stand_in = function.entry_block.add_argument(value.type, ir.Location.current)
                attributes.append(ir.DictAttr.get({internals.NAME: ir.StringAttr.get(names[value])}))
            value.replace_all_uses_with(stand_in)
    # For each state that it takes, a function gives the token of its last read or write.
    tokens |= {op.operands[0]: op.results[-1] for op in own if op.name in (_READ, _WRITE)}
    for argument, attribute in zip(function.arguments, attributes, strict=True):
        if argument in tokens:
            results[attribute[internals.MUTATION].value] = tokens[argument]
    function.arg_attrs = attributes
    program.set_results(results)
    _keep(program, set(own))


def cut_to_weights(program: Program, wanted: Collection[str]) -> None:
    """Leaves only what gives the `wanted` weights."""
    program.set_results({name: program.values[name] for name in wanted})
    _keep(program, [])


def _keep(program: Program, kept: Collection[Op]) -> None:
    for op in [op for op in reversed(program.ops) if not is_fixed(op) and op not in kept]:
        op.erase()
    prune(program)
    program.keep_arguments([at for at, argument in enumerate(program.function.arguments) if any(argument.uses)])


def _is_tensor(value: Value) -> bool:
    """The others are a state's handle, and the tokens that order its reads and writes."""
    return isinstance(value.type, ir.RankedTensorType)


def _is_state(program: Program, value: Value, at: int) -> bool:
    """Whether the value is what a state still holds when the op at this position runs."""
    if (op := producer(value)).name != _READ:
        return False
    since = program.ops[int(program.names[value].partition(".")[0]) : at]
    return not any(other.name == _WRITE and other.operands[0] == op.operands[0] for other in since)


def prune(program: Program) -> None:
    for op in reversed([op.operation for op in program.function.entry_block.operations]):
        if op.results and is_fixed(op) and not any(op.result.uses):
            op.erase()


def fill_blobs(program: Program) -> None:
    """Gives each stored weight that is still used its bytes."""
    for op in [op.operation for op in program.function.entry_block.operations]:
        if op.results and blob_name(op.results[0]):
            with ir.InsertionPoint(op):
                op.result.replace_all_uses_with(values.resource("filled", op.result.type, program.stored(op.result)))
            op.erase()
