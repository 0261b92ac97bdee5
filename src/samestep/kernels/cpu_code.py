"""Translates a kernel's graph into LLVM vector code.

The vectors are written out, not left to an auto-vectoriser: LLVM splits them to fit the machine at hand. There is no
fast-math and no fused multiply-add, and a short block goes through the same instructions by way of a padded copy, so
an element's result depends on nothing but its inputs.
"""

import struct

import numpy as np

from samestep.kernels.formats import BLOCK
from samestep.kernels.graph import Level, Node, trace
from samestep.kernels.kernel import Kernel

LANES = 16
PREFETCH = 256
"""How many elements ahead to ask for. The hardware's own prefetcher stops at the end of each page."""

_SCALAR = {"f32": "float", "f64": "double", "i32": "i32", "bool": "i1"}
_STORED = {4: "float", 2: "i16", 1: "i8"}
_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "ne": "fcmp une"}
_FLOAT_OPS |= {op: f"fcmp o{op}" for op in ("lt", "le", "gt", "ge")}
_INT_OPS = {op: op for op in ("add", "sub", "mul", "and", "or", "xor", "shl")} | {"shr": "ashr", "ne": "icmp ne"}
_INT_OPS |= {op: f"icmp s{op}" for op in ("lt", "le", "gt", "ge")}
_CASTS = {"to_bits": "bitcast", "from_bits": "bitcast", "narrow": "fptrunc"}


def _vector(scalar: str) -> str:
    return f"<{LANES} x {scalar}>"


_INTS, DOUBLES = _vector("i32"), _vector("double")


def unit(kernel: Kernel) -> int:
    """The elements of one turn of the inner loop. Chunks are counted in these."""
    return BLOCK if kernel.blocked else LANES


class _Section:
    """Straight-line code. Each method adds instructions and returns the result's name."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lines: list[str] = []

    def __str__(self) -> str:
        return "\n  ".join(self._lines)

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
        vector = _vector(type)
        first = self.let(f"insertelement {vector} poison, {type} {scalar}, i64 0")
        return self.let(f"shufflevector {vector} {first}, {vector} poison, {_INTS} zeroinitializer")


class Code:
    """What goes inside the loops of `cpu_loops`, with each instruction in the outermost one that can hold it."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.graph, self.unit = kernel, trace(kernel), unit(kernel)
        self.parts = range(self.unit // LANES)
        self.entry, self.tensor, self.segment = _Section("entry"), _Section("tensor"), _Section("segment")
        self.copy_in, self.body, self.copy_out = _Section("in"), _Section("body"), _Section("out")
        self._scalars: dict[Node, str] = {}
        self._vectors: dict[tuple[Node, int], str] = {}
        loaded = {node.value for node in self.graph.nodes() if node.op == "load"}
        self._pointers = {column: self._pointer(column) for column in sorted(loaded | set(self.graph.stores))}
        valid = self.segment.splat("i32", self.segment.let("trunc i64 %valid to i32"))
        self._masks = [self.segment.let(f"icmp slt {_INTS} {_lane_numbers(part)}, {valid}") for part in self.parts]
        self._write_body()

    def _stored_type(self, column: int) -> str:
        return _STORED[self.kernel.columns[column].dtype.itemsize]

    def _pointer(self, column: int) -> str:
        """Where the inner loop finds a column: in the tensor, or for a short block in a padded copy."""
        part, type = self.kernel.columns[column], self._stored_type(column)
        base = self.tensor.read("ptr", "%address_row", column)
        if part.per_block:
            return self.body.at(type, self.segment.at(type, base, "%block"), "%place")
        # A small tensor is over before any prefetcher starts, so its first lines are asked for at once.
        for line in range(8):
            self.tensor.prefetch(self.tensor.at("i8", base, 64 * line))
        real = self.segment.at(type, base, "%offset")
        padded = self.entry.let(f"alloca <{self.unit} x {type}>, align 64")
        size = self.segment.let(f"mul i64 %valid, {part.dtype.itemsize}")
        self.copy_in.do(f"store <{self.unit} x {type}> zeroinitializer, ptr {padded}, align 64")
        self.copy_in.do(f"call void @llvm.memcpy.p0.p0.i64(ptr {padded}, ptr {real}, i64 {size}, i1 false)")
        if column in self.graph.stores:
            self.copy_out.do(f"call void @llvm.memcpy.p0.p0.i64(ptr {real}, ptr {padded}, i64 {size}, i1 false)")
        pointer = self.body.at(type, self.segment.let(f"select i1 %short, ptr {padded}, ptr {real}"), "%element")
        for ahead in range(PREFETCH, PREFETCH + self.unit, 64 // part.dtype.itemsize):
            self.body.prefetch(self.body.at(type, pointer, ahead))
        return pointer

    def _scalar(self, node: Node) -> str:
        if node not in self._scalars:
            self._scalars[node] = self._new_scalar(node)
        return self._scalars[node]

    def _new_scalar(self, node: Node) -> str:
        code = self.tensor
        match node.op:
            case "constant":
                return _literal(node)
            case "number":
                return code.read("double", "%numbers", self.graph.numbers.index(node.value))
            case "taken":
                row = code.at(f"[{len(self.kernel.rule.takes)} x double]", "%taken", "%job")
                return code.read("double", row, node.value)
            case "step":
                return code.read("double", code.read("ptr", "%address_row", len(self.kernel.columns)), 0)
            case "seed":
                return code.let(f"trunc i64 {code.read('i64', '%extent', 3)} to i32")
            case "to_int":
                return code.let(f"trunc i64 {code.let(f'fptosi double {self._scalar(node.args[0])} to i64')} to i32")
        return code.let(_instruction(node, [self._scalar(arg) for arg in node.args], vector=False))

    def _value(self, node: Node, part: int) -> str:
        key = node, part if node.level == Level.ELEMENT else 0
        if key not in self._vectors:
            self._vectors[key] = self._new_value(*key)
        return self._vectors[key]

    def _new_value(self, node: Node, part: int) -> str:
        code = self.body
        if node.op == "constant":
            return f"splat ({_SCALAR[node.type]} {_literal(node)})"
        if node.level == Level.TENSOR:
            return self.tensor.splat(_SCALAR[node.type], self._scalar(node))
        match node.op:
            case "load":
                type, pointer = self._stored_type(node.value), self._pointers[node.value]
                if node.level == Level.BLOCK:
                    return code.splat("i32", code.let(f"sext {type} {code.read(type, pointer, 0)} to i32"))
                value = code.let(f"load {_vector(type)}, ptr {code.at(type, pointer, part * LANES)}, align 1")
                return value if type == "float" else code.let(f"sext {_vector(type)} {value} to {_INTS}")
            case "index":
                return code.let(f"add {_INTS} {code.splat('i32', '%index')}, {_lane_numbers(part)}")
            case "block_max":
                largest = "zeroinitializer"
                for each in self.parts:
                    value = self._unpadded(node.args[0], each)
                    largest = code.let(f"call {_INTS} @llvm.smax.v{LANES}i32({_INTS} {largest}, {_INTS} {value})")
                return code.splat("i32", code.let(f"call i32 @llvm.vector.reduce.smax.v{LANES}i32({_INTS} {largest})"))
        return code.let(_instruction(node, [self._value(arg, part) for arg in node.args], vector=True))

    def _unpadded(self, node: Node, part: int) -> str:
        type, value = _vector(_SCALAR[node.type]), self._value(node, part)
        return self.body.let(f"select {_vector('i1')} {self._masks[part]}, {type} {value}, {type} zeroinitializer")

    def _write_body(self) -> None:
        """One turn, a vector at a time so that few values are live. It ends with each sum in `%sum_after.N`."""
        code, stores = self.body, self.graph.stores
        sums = [f"%sum_before.{n}" for n in range(len(self.graph.sums))]
        for part in self.parts:
            for n, node in enumerate(self.graph.sums):
                wide = code.let(f"fpext {_vector('float')} {self._unpadded(node, part)} to {DOUBLES}")
                sums[n] = code.let(f"fadd {DOUBLES} {sums[n]}, {code.let(f'fmul {DOUBLES} {wide}, {wide}')}")
            for column, value in {column: self._value(node, part) for column, node in stores.items()}.items():
                type, pointer = self._stored_type(column), self._pointers[column]
                if type != "float":
                    value = code.let(f"trunc {_INTS} {value} to {_vector(type)}")
                if not self.kernel.columns[column].per_block:
                    code.do(f"store {_vector(type)} {value}, ptr {code.at(type, pointer, part * LANES)}, align 1")
                elif part == self.parts[-1]:
                    code.do(f"store {type} {code.let(f'extractelement {_vector(type)} {value}, i64 0')}, ptr {pointer}")
        for n, total in enumerate(sums):
            code.do(f"%sum_after.{n} = bitcast {DOUBLES} {total} to {DOUBLES}")


def _lane_numbers(part: int) -> str:
    return "<" + ", ".join(f"i32 {part * LANES + lane}" for lane in range(LANES)) + ">"


def _literal(node: Node) -> str:
    if node.type == "i32":
        return str(node.value)
    return "0x" + struct.pack(">d", np.float32(node.value) if node.type == "f32" else node.value).hex()


def _instruction(node: Node, args: list[str], *, vector: bool) -> str:
    result, *types = (_vector(_SCALAR[each.type]) if vector else _SCALAR[each.type] for each in (node, *node.args))
    typed = ", ".join(f"{type} {arg}" for type, arg in zip(types, args, strict=True))
    if node.op == "where":
        return f"select {typed}"
    if node.op in _CASTS:
        return f"{_CASTS[node.op]} {typed} to {result}"
    if node.op in ("sqrt", "pow"):
        return f"call {result} @llvm.{node.op}.{f'v{LANES}' if vector else ''}{node.type}({typed})"
    opcode = (_FLOAT_OPS if node.args[0].type in ("f32", "f64") else _INT_OPS)[node.op]
    return f"{opcode} {types[0]} {', '.join(args)}"
