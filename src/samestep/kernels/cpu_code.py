"""Translates a kernel's graph into LLVM vector code.

The vectors are written out, not left to an auto-vectoriser: LLVM splits them to fit the machine at hand. There is no
fast-math and no fused multiply-add, and a short block goes through the same instructions by way of a padded copy, so
an element's result depends on nothing but its inputs.
"""

from itertools import product

from samestep.kernels.cpu_vectors import SCALAR, Section, integers, literal
from samestep.kernels.formats import BLOCK
from samestep.kernels.graph import Level, Node, trace
from samestep.kernels.kernel import Kernel

_STORED = {4: "float", 2: "i16", 1: "i8"}


def unit(kernel: Kernel) -> int:
    """The elements of one turn of the inner loop. Chunks are counted in these."""
    narrow = any(part.dtype.itemsize < 4 for part in kernel.columns)
    return BLOCK if kernel.blocked else 32 if narrow else 16


class Code:
    """What goes inside the loops of `cpu_loops`, with each instruction in the outermost one that can hold it.

    A turn has one or two *parts*, each a vector of `lanes` elements.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.graph, self.unit = kernel, trace(kernel), unit(kernel)
        self.lanes = min(self.unit, 32)
        self._parts, self._nodes = range(self.unit // self.lanes), self.graph.nodes()
        self._loads = {node.value: node for node in self._nodes if node.op == "load"}
        # float32 memory and the float16 instructions have their elements in order.
        ends = [*self._loads.values(), *self.graph.stores.values()]
        in_order = any(node.type == "f32" for node in ends) or any(node.op == "from_float16" for node in self._nodes)
        self.entry, self.tensor, self.segment, self.copy_in, self.body, self.copy_out = (
            Section(name, self.lanes, in_order=in_order) for name in ("entry", "tensor", "segment", "in", "body", "out")
        )
        self._scalars: dict[Node, str] = {}
        self._vectors: dict[tuple[Node, int], str] = {}
        self._pointers = {column: self._pointer(column) for column in sorted({*self._loads, *self.graph.stores})}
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
        start = self.segment.let(f"select i1 %short, ptr {padded}, ptr {real}")
        pointer, ahead = self.body.at(type, start, "%element"), self.body.at(type, start, "%element_ahead")
        for line in range(0, self.unit * part.dtype.itemsize, 64):
            self.body.prefetch(self.body.at("i8", ahead, line))
        return pointer

    def _scalar(self, node: Node) -> str:
        if node not in self._scalars:
            self._scalars[node] = self._new_scalar(node)
        return self._scalars[node]

    def _new_scalar(self, node: Node) -> str:
        code = self.tensor
        match node.op:
            case "constant":
                return literal(node)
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
        return code.apply(node, [self._scalar(arg) for arg in node.args], vector=False)

    def _value(self, node: Node, part: int) -> str:
        key = node, part if node.level == Level.ELEMENT else 0
        if key not in self._vectors:
            self._vectors[key] = self._new_value(*key)
        return self._vectors[key]

    def _new_value(self, node: Node, part: int) -> str:
        code, vector = self.body, self.body.vector
        if node.op == "constant":
            return f"splat ({SCALAR[node.type]} {literal(node)})"
        if node.level == Level.TENSOR:
            return self.tensor.splat(SCALAR[node.type], self._scalar(node))
        if node.op == "block_max":
            return code.largest([self._unpadded(node.args[0], each) for each in self._parts])
        args = [self._value(arg, part) for arg in node.args]
        match node.op:
            case "load":
                type, pointer = self._stored_type(node.value), self._pointers[node.value]
                if node.level == Level.BLOCK:
                    return code.splat(type, code.read(type, pointer, 0))
                value = code.let(f"load {vector(type)}, ptr {code.at(type, pointer, part * self.lanes)}, align 1")
                return code.let(f"sext {vector(type)} {value} to {vector('i16')}") if type == "i8" else value
            case "ramp":
                first, slope = map(self._scalar, node.args)
                places = integers(part * self.lanes + element for element in code.elements)
                rises = self.tensor.let(f"mul {vector('i32')} {args[1]}, {places}")
                start = code.let(f"add i32 {first}, {code.let(f'mul i32 {slope}, %index')}")
                return code.let(f"add {vector('i32')} {code.splat('i32', start)}, {rises}")
            case "high" | "low":
                return code.half(args[0], high=node.op == "high")
            case "widen":
                return code.widened(args[0])
            case "extend":
                return code.extended(args[0])
            case "from_float16":
                halves = code.let(f"bitcast {vector('i16')} {args[0]} to {vector('half')}")
                return code.let(f"fpext {vector('half')} {halves} to {vector('float')}")
        return code.apply(node, args, vector=True)

    def _unpadded(self, node: Node, part: int) -> str:
        """The value, with 0 in the lanes beyond the end of a short block."""
        code, vector = self.segment, self.segment.vector
        lane, elements = ("i16", [*range(self.lanes)]) if node.type == "i16" else ("i32", code.elements)
        places = integers((part * self.lanes + element for element in elements), lane)
        valid = code.splat(lane, code.let(f"trunc i64 %valid to {lane}"))
        exists = code.let(f"icmp slt {vector(lane)} {places}, {valid}")
        type, value = vector(SCALAR[node.type]), self._value(node, part)
        return self.body.let(f"select {vector('i1')} {exists}, {type} {value}, {type} zeroinitializer")

    def _write_body(self) -> None:
        """One turn. It ends with each sum in `%sum_after.N`.

        A value's *stage* is the number of roots and divisions that it waits for. The second part runs a stage behind
        the first, which gives the processor other work meanwhile. What needs a block's maxima comes last.
        """
        slow = [node for node in self._nodes if node.op in ("sqrt", "div") and node.level == Level.ELEMENT]
        stage: dict[Node, int] = {}
        last: set[Node] = set()
        for node in self._nodes:
            stage[node] = max((stage[arg] + (arg in slow) for arg in node.args), default=0)
            if node.op == "block_max" or last.intersection(node.args):
                last.add(node)
        needed_last = [arg for node in self._nodes if node in last for arg in node.args if arg not in last]

        code, doubles = self.body, self.body.vector("double")
        sums = [f"%sum_before.{n}" for n in range(len(self.graph.sums))]
        work = product(self._parts, range(max(stage.values()) + 1))
        for part, now in sorted(work, key=lambda pair: (sum(pair), pair)):
            for node in (*slow, *needed_last):
                if stage[node] == now:
                    self._value(node, part)
            for column, node in self.graph.stores.items():
                if stage[node] == now and node not in last:
                    self._store(column, part)
            for n, node in enumerate(self.graph.sums):
                if stage[node] == now:
                    wide = code.let(f"fpext {code.vector('float')} {self._unpadded(node, part)} to {doubles}")
                    sums[n] = code.let(f"fadd {doubles} {sums[n]}, {code.let(f'fmul {doubles} {wide}, {wide}')}")
        for part, (column, node) in product(self._parts, self.graph.stores.items()):
            if node in last:
                self._store(column, part)
        for n, total in enumerate(sums):
            code.do(f"%sum_after.{n} = bitcast {doubles} {total} to {doubles}")

    def _store(self, column: int, part: int) -> None:
        code, type, pointer = self.body, self._stored_type(column), self._pointers[column]
        # Every load must see the values from before any store, even if two columns are the same memory.
        for load in self._loads.values():
            self._value(load, part)
        value, vector = self._value(self.graph.stores[column], part), code.vector(type)
        if type == "i8":
            value = code.let(f"trunc {code.vector('i16')} {value} to {vector}")
        if not self.kernel.columns[column].per_block:
            code.do(f"store {vector} {value}, ptr {code.at(type, pointer, part * self.lanes)}, align 1")
        elif part == self._parts[-1]:
            code.do(f"store {type} {code.let(f'extractelement {vector} {value}, i64 0')}, ptr {pointer}")
