"""Writes LLVM instructions on vectors of a given number of lanes."""

import struct
import sys
from collections.abc import Iterable

import numpy as np

from samestep.kernels.graph import Node

SCALAR = {"f32": "float", "f64": "double", "i32": "i32", "i16": "i16", "bool": "i1", "bool16": "i1"}
_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "ne": "fcmp une"}
_FLOAT_OPS |= {op: f"fcmp o{op}" for op in ("lt", "le", "gt", "ge")}
_INT_OPS = {op: op for op in ("add", "sub", "mul", "and", "or", "xor", "shl")} | {"shr": "ashr", "ne": "icmp ne"}
_INT_OPS |= {op: f"icmp s{op}" for op in ("lt", "le", "gt", "ge")}
_CASTS = {"to_bits": "bitcast", "from_bits": "bitcast", "narrow": "fptrunc"}


def literal(node: Node) -> str:
    if node.type in ("i32", "i16"):
        return str(node.value)
    return "0x" + struct.pack(">d", np.float32(node.value) if node.type == "f32" else node.value).hex()


def integers(values: Iterable[int], type: str = "i32") -> str:
    return "<" + ", ".join(f"{type} {value}" for value in values) + ">"


class Section:
    """Straight-line code. Each method adds instructions and returns the result's name.

    A 16-bit vector has its elements in order. A 32-bit one has them as in `elements`: unless it must be `in_order`, the
    even ones come first, so that going to and from 16 bits moves nothing across lanes.
    """

    def __init__(self, name: str, lanes: int, *, in_order: bool) -> None:
        self._name, self._lanes, self._in_order = name, lanes, in_order or sys.byteorder == "big"
        self._lines: list[str] = []
        self._shorts, self._ints, self._pairs = self.vector("i16"), self.vector("i32"), f"<{lanes // 2} x i32>"
        self.elements = [*range(lanes)] if self._in_order else [*range(0, lanes, 2), *range(1, lanes, 2)]

    def __str__(self) -> str:
        return "\n  ".join(self._lines)

    def vector(self, scalar: str) -> str:
        return f"<{self._lanes} x {scalar}>"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def let(self, instruction: str) -> str:
        name = f"%{self._name}.{len(self._lines)}"
        self.do(f"{name} = {instruction}")
        return name

    def at(self, type: str, base: str, index: int | str) -> str:
        return self.let(f"getelementptr {type}, ptr {base}, i64 {index}")

    def read(self, type: str, base: str, index: int | str) -> str:
        return self.let(f"load {type}, ptr {self.at(type, base, index)}")

    def prefetch(self, pointer: str) -> None:
        self.do(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 3, i32 1)")

    def splat(self, type: str, scalar: str) -> str:
        first = self.let(f"insertelement {self.vector(type)} poison, {type} {scalar}, i64 0")
        return self._shuffle(self.vector(type), first, "poison", [0] * self._lanes)

    def apply(self, node: Node, args: list[str], *, vector: bool) -> str:
        """One of the graph's operations that is one instruction."""
        scalars = [SCALAR[each.type] for each in (node, *node.args)]
        result, *types = map(self.vector, scalars) if vector else scalars
        typed = ", ".join(f"{type} {arg}" for type, arg in zip(types, args, strict=True))
        if node.op == "where":
            return self.let(f"select {typed}")
        if node.op in _CASTS:
            return self.let(f"{_CASTS[node.op]} {typed} to {result}")
        if node.op in ("sqrt", "pow"):
            return self.let(f"call {result} @llvm.{node.op}.{f'v{self._lanes}' if vector else ''}{node.type}({typed})")
        opcode = (_FLOAT_OPS if node.args[0].type in ("f32", "f64") else _INT_OPS)[node.op]
        return self.let(f"{opcode} {types[0]} {', '.join(args)}")

    def largest(self, vectors: list[str]) -> str:
        """The largest of all lanes of some 16-bit vectors, in every lane."""
        shorts, suffix = self._shorts, f"v{self._lanes}i16"
        largest, *others = vectors
        for other in others:
            largest = self.let(f"call {shorts} @llvm.umax.{suffix}({shorts} {largest}, {shorts} {other})")
        return self.splat("i16", self.let(f"call i16 @llvm.vector.reduce.umax.{suffix}({shorts} {largest})"))

    def half(self, ints: str, *, high: bool) -> str:
        """The upper or lower 16 bits of each element."""
        lanes, pairs = range(self._lanes), self._pairs
        if self._in_order:
            ints = self.let(f"ashr {self._ints} {ints}, splat (i32 16)") if high else ints
            return self.let(f"trunc {self._ints} {ints} to {self._shorts}")
        middle = self._lanes // 2
        even, odd = (self._shuffle(self._ints, ints, "poison", side) for side in (lanes[:middle], lanes[middle:]))
        if high:
            even = self.let(f"lshr {pairs} {even}, splat (i32 16)")
        else:
            odd = self.let(f"shl {pairs} {odd}, splat (i32 16)")
        even, odd = (self.let(f"bitcast {pairs} {each} to {self._shorts}") for each in (even, odd))
        return self._shuffle(self._shorts, even, odd, [lane + self._lanes * (lane % 2) for lane in lanes])

    def widened(self, shorts: str) -> str:
        """Each element as the upper 16 bits of an int32."""
        lanes, pairs = range(self._lanes), self._pairs
        if self._in_order:
            halves = ("zeroinitializer", shorts) if sys.byteorder == "little" else (shorts, "zeroinitializer")
            woven = self._shuffle(self._shorts, *halves, [lane + side for lane in lanes for side in (0, self._lanes)])
            return self.let(f"bitcast <{2 * self._lanes} x i16> {woven} to {self._ints}")
        both = self.let(f"bitcast {self._shorts} {shorts} to {pairs}")
        even, odd = self.let(f"shl {pairs} {both}, splat (i32 16)"), self.let(f"and {pairs} {both}, splat (i32 -65536)")
        return self._shuffle(pairs, even, odd, lanes)

    def extended(self, shorts: str) -> str:
        if self._in_order:
            return self.let(f"sext {self._shorts} {shorts} to {self._ints}")
        return self.let(f"ashr {self._ints} {self.widened(shorts)}, splat (i32 16)")

    def _shuffle(self, type: str, first: str, second: str, lanes: list[int] | range) -> str:
        return self.let(f"shufflevector {type} {first}, {type} {second}, <{len(lanes)} x i32> {integers(lanes)}")
