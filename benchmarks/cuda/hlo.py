"""Reading optimized HLO, and counting what one device would do to run it."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from jax.stages import Compiled

# These launch no kernel. They name, order or wait for buffers, or start a transfer with the host.
_FREE = re.compile(
    r"parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|add-dependency|after-all"
    r"|copy-start|async-update|.*-done"
)
_COLLECTIVE = re.compile(r"(all-(reduce|gather|to-all)|reduce-scatter|collective-\w+)(-start)?")
_CONTROL_FLOW = ("while", "conditional", "call", "async-start")


class Buffer(NamedTuple):
    itemsize: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Instruction(NamedTuple):
    opcode: str
    results: list[Buffer]
    operands: dict[str, list[Buffer]]  # by name, so one that is passed twice is read once
    callees: list[list["Instruction"]]
    attributes: str

    @property
    def is_kernel(self) -> bool:
        is_free = _FREE.fullmatch(self.opcode) or self.opcode in _CONTROL_FLOW
        return not (is_free or self.is_collective)

    @property
    def is_collective(self) -> bool:
        return bool(_COLLECTIVE.fullmatch(self.opcode))

    @property
    def inputs(self) -> list[Buffer]:
        return [buffer for buffers in self.operands.values() for buffer in buffers]


@dataclasses.dataclass
class Counts:
    bytes: float = 0  # each kernel's operands and results, in full
    kernels: float = 0
    matmul: float = 0  # bfloat16 FLOPs. Tensor cores take twice as long over float32 ones
    collectives: float = 0
    waits: float = 0  # loops and branches whose predicate the host must read

    def add(self, other: "Counts", times: float) -> None:
        for name, value in vars(other).items():
            vars(self)[name] += times * value


def parse(program: Compiled) -> list[Instruction]:
    """The entry computation. HLO text defines each name before its use."""
    computations: dict[str, list[Instruction]] = {}
    buffers: dict[str, list[Buffer]] = {}
    text = program.as_text()
    for name, body in re.findall(r"^(?:ENTRY )?%(\S+) .*\{\n((?: .*\n)*)\}", text, re.M):
        computations[name] = []
        for line in body.splitlines():
            target, definition = line.split(" = ", 1)
            kind, opcode, rest = re.split(r" ([a-z-]+)\(", definition, maxsplit=1)
            operands, _, attributes = rest.partition(")")
            buffers[_names(target)[0]] = results = _buffers(kind)
            attributes = re.sub(r"(condition|to_apply)=%\S+", "", attributes)
            callees = [computations[n] for n in _names(attributes) if n in computations]
            inputs = {n: buffers[n] for n in _names(operands)}
            computations[name].append(Instruction(opcode, results, inputs, callees, attributes))
    return computations[re.findall(r"^ENTRY %(\S+)", text, re.M)[0]]


def kernels(computation: list[Instruction]) -> Iterator[Instruction]:
    """Each kernel once, those in loops and branches included."""
    for instruction in computation:
        if instruction.is_kernel:
            yield instruction
        elif instruction.opcode in _CONTROL_FLOW:
            for callee in instruction.callees:
                yield from kernels(callee)


def count(computation: list[Instruction], period: int = 1) -> Counts:
    """The mean for one call, if a conditional block runs once in `period` calls."""
    total = Counts()
    for instruction in computation:
        if instruction.is_kernel:
            total.kernels += 1
            total.bytes += sum(
                b.itemsize * b.size for b in instruction.inputs + instruction.results
            )
            total.matmul += _matmul(instruction)
        elif instruction.is_collective:
            total.collectives += 1
        elif instruction.opcode in _CONTROL_FLOW:
            inside = max((count(c, period) for c in instruction.callees), key=lambda c: c.bytes)
            if trips := re.search(r"known_trip_count\D+(\d+)", instruction.attributes):
                total.add(inside, int(trips[1]))
            elif instruction.opcode in ("while", "conditional"):
                total.add(inside, 1 / period)
                total.waits += 1
            else:
                total.add(inside, 1)
    return total


def _matmul(instruction: Instruction) -> float:
    """The cost of a `dot`, of a call to cuBLAS, or of all those in a fusion."""
    contracted = re.search(r"lhs_contracting_dim[a-z]+\D+([\d,\"]+)", instruction.attributes)
    if not contracted:
        return sum(_matmul(inner) for callee in instruction.callees for inner in callee)
    left = instruction.inputs[0]
    depth = math.prod(left.shape[int(axis)] for axis in re.findall(r"\d+", contracted[1]))
    # Full precision bypasses the tensor cores: an H100 peaks at 67 TFLOPS, against 989 in bfloat16.
    is_full = re.search(r"operand_precision\W+highest", instruction.attributes, re.I)
    return 2 * instruction.results[0].size * depth * (989 / 67 if is_full else left.itemsize / 2)


def _names(text: str) -> list[str]:
    return re.findall(r"%([\w.-]+)", text)


def _buffers(kind: str) -> list[Buffer]:
    """The arrays in a type such as `(f32[8,2]{1,0}, pred[])`."""
    return [
        Buffer(math.ceil(int(bits or 8) / 8), tuple(map(int, re.findall(r"\d+", shape))))
        for bits, shape in re.findall(r"(?:pred|[a-z]+(\d+)\w*)\[(.*?)\]", kind)
    ]
