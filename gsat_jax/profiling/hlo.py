"""Parses optimized HLO text into the kernels that a program launches, each with its stage, FLOPs and memory traffic."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

UNSCOPED_STAGE = "other"
"""The stage of a kernel that is in no named scope."""

_COMPUTATION_PATTERN = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?:  .*\n)*)\}$", re.MULTILINE)
_INSTRUCTION_PATTERN = re.compile(r"  (?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_ARRAY_PATTERN = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_TRANSFORMATION_PATTERN = re.compile(r"\b(?:vmap|jvp|transpose)\(")
_CONTROL_FLOW_SCOPES = {"while", "body", "cond", "closed_call", "checkpoint", "shard_map"}

# Sets of opcodes. Those in `_NO_KERNEL` launch nothing, and those in `_NO_FLOPS` do no arithmetic.
_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "async-done", "copy-done"}
_PARTIAL_READS = {"slice", "dynamic-slice", "gather"}
_NO_FLOPS = {*_NO_KERNEL, *_PARTIAL_READS, "broadcast", "concatenate", "copy", "copy-start", "dynamic-update-slice"}
_NO_FLOPS |= {"iota", "pad", "reshape", "reverse", "transpose", "sort"}


class Kernel(NamedTuple):
    """A kernel, library call or copy. `flops`, `bytes` and `seconds` are for one of its `launches`."""

    name: str
    stage: str
    launches: int
    flops: int
    bytes: int
    seconds: float = 0.0


def parse_kernels(hlo: str) -> list[Kernel]:
    """Returns the kernels of `hlo` in launch order. A loop of unknown trip count counts once, as does each branch."""
    module = _Module(hlo)
    return list(module.iterate_kernels(module.entry, 1, UNSCOPED_STAGE))


def parse_stage(op_name: str) -> str | None:
    """Returns the outermost `jax.named_scope` in `op_name`. Flax's scopes are skipped: they begin with a capital."""
    for scope in op_name.partition(";")[0].split("/")[:-1]:
        name = _TRANSFORMATION_PATTERN.sub("", scope).rstrip(")")
        if re.fullmatch("[a-z_]+", name) and name not in _CONTROL_FLOW_SCOPES:
            return f"{name}, backward" if "transpose(" in op_name else name
    return None


class _Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    def find_attribute(self, pattern: str) -> str:
        """Returns group 1 of the first match of `pattern` in `attributes`, or "" if there is none."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else ""

    @property
    def declared_stage(self) -> str | None:
        """The stage in the instruction's own `op_name`."""
        return parse_stage(self.find_attribute(r'op_name="([^"]*)"'))

    @property
    def is_control_flow(self) -> bool:
        """Whether it only launches other kernels. The CPU backend compiles a small loop into a single kernel."""
        return self.opcode in ("while", "conditional", "call") and "xla_cpu_small_call" not in self.attributes

    @property
    def dimensions(self) -> list[int]:
        """The dimensions of the first array in the result."""
        return _parse_integers(_ARRAY_PATTERN.findall(self.shape)[0][1])

    @property
    def bytes(self) -> int:
        """The total size of the arrays in the result."""
        arrays = _ARRAY_PATTERN.findall(self.shape)
        return sum(int(bits or 8) * math.prod(_parse_integers(dimensions)) // 8 for bits, dimensions in arrays)


_Computation = dict[str, _Instruction]


class _Module:
    """A parsed HLO module. `entry` is its entry computation."""

    def __init__(self, hlo: str) -> None:
        self._computations: dict[str, _Computation] = {}
        for is_entry, computation_name, lines in _COMPUTATION_PATTERN.findall(hlo):
            self._computations[computation_name] = {
                name: _Instruction(name, shape, opcode, re.findall(r"%([^\s,]+)", operands), attributes)
                for name, shape, opcode, operands, attributes in _INSTRUCTION_PATTERN.findall(lines)
            }
            if is_entry:
                self.entry = self._computations[computation_name]

    def iterate_kernels(self, computation: _Computation, launch_count: int, default_stage: str) -> Iterator[Kernel]:
        """Yields the kernels of `computation`, which runs `launch_count` times, and of its control flow."""
        stages = self._assign_stages(computation)
        for name, instruction in computation.items():
            stage = stages.get(name, default_stage)
            if instruction.is_control_flow:
                for callee, call_count in self._list_callees(instruction):
                    yield from self.iterate_kernels(callee, launch_count * call_count, stage)
            elif instruction.opcode not in _NO_KERNEL:
                flops = self._count_flops(instruction, computation)
                yield Kernel(name, stage, launch_count, flops, self._count_bytes(instruction, computation))

    def _assign_stages(self, computation: _Computation) -> dict[str, str]:
        """Returns stages by instruction name.

        XLA drops `op_name` from some instructions that it rewrites. Such an instruction gets the stage of its latest
        operand, or else that of its first user.
        """
        indices, stages = {name: index for index, name in enumerate(computation)}, dict[str, str]()
        unnamed = {
            name
            for name, instruction in computation.items()
            if instruction.opcode in _NO_KERNEL or not instruction.find_attribute("(op_name)=")
        }
        for name, instruction in computation.items():
            stage = instruction.declared_stage if instruction.is_control_flow else self._infer_stage(instruction)
            if stage:
                stages[name] = stage
            elif name in unnamed and (operands := stages.keys() & instruction.operands):
                stages[name] = stages[max(operands, key=indices.__getitem__)]
        first_user_stages: dict[str, str] = {}
        for name, instruction in reversed(computation.items()):
            if name in unnamed and name in first_user_stages:
                stages.setdefault(name, first_user_stages[name])
            if name in stages:
                first_user_stages |= dict.fromkeys(instruction.operands, stages[name])
        return stages

    def _list_callees(self, instruction: _Instruction) -> list[tuple[_Computation, int]]:
        """Returns each called computation with its call count. A loop of known trip count never runs its condition."""
        if trip_count := instruction.find_attribute(r'"known_trip_count":\{"n":"(\d+)"'):
            return [(self._computations[instruction.find_attribute(r"body=%([^\s,]+)")], int(trip_count))]
        if instruction.opcode in ("fusion", "call", "async-start", "while", "conditional"):
            names = re.findall(r"%([^\s,}]+)", re.sub(r"control-predecessors=\{.*?\}", "", instruction.attributes))
            return [(self._computations[name], 1) for name in names if name in self._computations]
        return []

    def _infer_stage(self, instruction: _Instruction) -> str | None:
        """Returns a kernel's stage. That of a fusion is the stage that contributes most of its FLOPs."""
        if instruction.opcode in _NO_KERNEL:
            return None
        flops_by_stage = Counter[str]()
        for callee, _ in self._list_callees(instruction):
            for inner in callee.values():
                if stage := self._infer_stage(inner):
                    flops_by_stage[stage] += 1 + self._count_flops(inner, callee)
        return flops_by_stage.most_common(1)[0][0] if flops_by_stage else instruction.declared_stage

    def _count_flops(self, instruction: _Instruction, computation: _Computation) -> int:
        """Counts two for each multiply-add of a matrix product, and one for any other operation on one element."""
        if callees := self._list_callees(instruction):
            return sum(
                count * self._count_flops(inner, callee) for callee, count in callees for inner in callee.values()
            )
        if contracted_axes := instruction.find_attribute(r'lhs_contracting_dim(?:s=\{|ensions":\[)([^]}]+)'):
            lhs_dimensions = computation[instruction.operands[0]].dimensions
            contracted_size = math.prod(lhs_dimensions[axis] for axis in _parse_integers(contracted_axes))
            return 2 * math.prod(instruction.dimensions) * contracted_size
        opcode = instruction.opcode
        if opcode in ("reduce", "reduce-window", "scatter"):
            return math.prod(computation[instruction.operands[2 if opcode == "scatter" else 0]].dimensions)
        return 0 if opcode in _NO_FLOPS or opcode == "custom-call" else math.prod(instruction.dimensions)

    def _count_bytes(self, instruction: _Instruction, computation: _Computation) -> int:
        """Returns the bytes that `instruction` reads and writes."""
        if instruction.opcode == "fusion":
            [(callee, _)] = self._list_callees(instruction)
            parameters = (inner for inner in callee.values() if inner.opcode == "parameter")
            bytes_read = sum(_count_bytes_read(parameter, callee) for parameter in parameters)
            return bytes_read + _count_bytes_written([*callee.values()][-1], callee)
        users = {instruction.name: instruction}
        bytes_read = sum(_count_bytes_read(computation[name], users) for name in set(instruction.operands))
        return bytes_read + _count_bytes_written(instruction, computation)


def _count_bytes_read(array: _Instruction, computation: _Computation) -> int:
    """Returns the bytes of `array` that `computation` reads. A slice reads its part, and an in-place update none."""
    total = 0
    for user in (instruction for instruction in computation.values() if array.name in instruction.operands):
        opcode = user.opcode if user.operands[0] == array.name else None
        if opcode == "bitcast":
            total += _count_bytes_read(user, computation)
        elif opcode != "dynamic-update-slice":
            total += user.bytes if opcode in _PARTIAL_READS else array.bytes
    return min(total, array.bytes)


def _count_bytes_written(result: _Instruction, computation: _Computation) -> int:
    if result.opcode in ("tuple", "bitcast"):
        return sum(_count_bytes_written(computation[name], computation) for name in result.operands)
    if result.opcode == "custom-call":  # a library call's results after the first are its workspace
        return result._replace(shape=result.shape.partition(" ")[0]).bytes
    return (computation[result.operands[1]] if result.opcode == "dynamic-update-slice" else result).bytes


def _parse_integers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))
