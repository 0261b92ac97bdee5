"""The loops of a CPU kernel, in LLVM's language: over chunks, the rows of a chunk, and the blocks of a row."""

from samestep.kernels.cpu_code import Code
from samestep.kernels.cpu_compiler import ATTRIBUTES
from samestep.kernels.kernel import Kernel

STRANDS = 6
"""A long segment is always cut into this many, each with sums of its own. So a tuning, which says how many of them are
worked on together, cannot change the order of any addition."""
SHORTEST_STRAND = 2048
VISIT = 128
"""Elements of one strand that are done before the next has its turn, unless it is worked on alone."""

TABLES = ("chunks", "addresses", "extents", "numbers", "taken", "partial_sums", "sums")
"""Both functions take one array of int64: the next chunk, the one to stop at, a `Tuning`, then these addresses."""


def source(kernel: Kernel) -> str:
    """A module with two functions. Any number of threads call `run`, and then one calls `finish`."""
    return _run(kernel) + _finish(kernel) + ATTRIBUTES


def _for_sums(kernel: Kernel, text: str) -> str:
    return "".join(text.replace("#", str(n)) for n in range(len(kernel.rule.sums)))


def _header() -> str:
    fields = {"chunk_count": "i64", "together": "i64", "prefetch": "i64"} | dict.fromkeys(TABLES, "ptr")
    return "".join(
        f"""
  %{name}_at = getelementptr i64, ptr %header, i64 {place}
  %{name} = load {type}, ptr %{name}_at"""
        for place, (name, type) in enumerate(fields.items(), 1)
    )


def _chunk(kernel: Kernel) -> str:
    """A chunk is a tensor's number (`job`) and a range of its blocks."""
    return f"""
  %job_at = getelementptr [3 x i64], ptr %chunks, i64 %chunk, i64 0
  %first_at = getelementptr i64, ptr %job_at, i64 1
  %last_at = getelementptr i64, ptr %job_at, i64 2
  %job = load i64, ptr %job_at
  %first = load i64, ptr %first_at
  %last = load i64, ptr %last_at
  %address_row = getelementptr [{len(kernel.columns) + (not kernel.rule.stateless)} x ptr], ptr %addresses, i64 %job
  %chunk_sums = getelementptr [{len(kernel.rule.sums)} x double], ptr %partial_sums, i64 %chunk"""


def _run(kernel: Kernel) -> str:
    code = Code(kernel)
    doubles = code.body.vector("double")
    visit, slots = VISIT // code.unit, f"[{STRANDS + 1} x {doubles}]"
    allocate = f"\n  %strand_sums.# = alloca {slots}, align 64"
    clear = (
        f"\n  call void @llvm.memset.p0.i64(ptr %strand_sums.#, i8 0, i64 {(STRANDS + 1) * code.lanes * 8}, i1 false)"
    )
    fetch = f"""
  %strand_sum_at.# = getelementptr {doubles}, ptr %strand_sums.#, i64 %strand
  %strand_sum.# = load {doubles}, ptr %strand_sum_at.#, align 64"""
    accumulate = f"\n  %sum_before.# = phi {doubles} [%strand_sum.#, %visit_start], [%sum_after.#, %turn_start]"
    put_back = f"\n  store {doubles} %sum_after.#, ptr %strand_sum_at.#, align 64"
    store = ""
    for strand in range(STRANDS + 1):
        store += f"""
  %one_at.{strand}.# = getelementptr {doubles}, ptr %strand_sums.#, i64 {strand}
  %one.{strand}.# = load {doubles}, ptr %one_at.{strand}.#, align 64
  %up_to.{strand}.# = fadd {doubles} {f"%up_to.{strand - 1}.#" if strand else "zeroinitializer"}, %one.{strand}.#"""
    store += f"""
  %total.# = call double @llvm.vector.reduce.fadd.v{code.lanes}f64(double 0.0, {doubles} %up_to.{STRANDS}.#)
  %total_at.# = getelementptr double, ptr %chunk_sums, i64 #
  store double %total.#, ptr %total_at.#"""
    return f"""
define void @run(ptr %header) #0 {{
start:{_header()}
  {code.entry}{_for_sums(kernel, allocate)}
  br label %take_chunk

take_chunk:
  %chunk = atomicrmw add ptr %header, i64 1 monotonic
  %chunks_left = icmp slt i64 %chunk, %chunk_count
  br i1 %chunks_left, label %chunk_start, label %done

chunk_start:{_chunk(kernel)}
  %extent = getelementptr [4 x i64], ptr %extents, i64 %job
  %row_length_at = getelementptr i64, ptr %extent, i64 1
  %shard_start_at = getelementptr i64, ptr %extent, i64 2
  %row_length = load i64, ptr %row_length_at
  %shard_start = load i64, ptr %shard_start_at
  %whole_blocks = udiv i64 %row_length, {code.unit}
  %rounded_up = add i64 %row_length, {code.unit - 1}
  %row_blocks = udiv i64 %rounded_up, {code.unit}
  {code.tensor}{_for_sums(kernel, clear)}
  br label %next_segment

next_segment:
  %block = phi i64 [%first, %chunk_start], [%next_block, %segment_end]
  %blocks_left = sub i64 %last, %block
  %chunk_over = icmp eq i64 %blocks_left, 0
  br i1 %chunk_over, label %chunk_end, label %segment_start

; A segment is either whole blocks of one row or the short block at its end.
segment_start:
  %row = udiv i64 %block, %row_blocks
  %block_in_row = urem i64 %block, %row_blocks
  %row_offset = mul i64 %row, %row_length
  %offset_in_row = mul i64 %block_in_row, {code.unit}
  %offset = add i64 %row_offset, %offset_in_row
  %first_index = add i64 %shard_start, %offset
  %whole_left = sub i64 %whole_blocks, %block_in_row
  %short = icmp eq i64 %whole_left, 0
  %whole_turns = call i64 @llvm.umin.i64(i64 %whole_left, i64 %blocks_left)
  %turn_count = select i1 %short, i64 1, i64 %whole_turns
  %elements_left = sub i64 %row_length, %offset_in_row
  %valid = call i64 @llvm.umin.i64(i64 %elements_left, i64 {code.unit})
  {code.segment}
  br i1 %short, label %copy_in, label %turns

copy_in:
  {code.copy_in}
  br label %turns

; Strands are visited in rotation, `together` at a time. What is left over, which is never nothing, is one more strand.
turns:
  %long = icmp ugt i64 %turn_count, {SHORTEST_STRAND * STRANDS // code.unit}
  %all_but_one = sub i64 %turn_count, 1
  %visits = udiv i64 %all_but_one, {STRANDS * visit}
  %even_share = mul i64 %visits, {visit}
  %strand_length = select i1 %long, i64 %even_share, i64 0
  %alone = icmp eq i64 %together, 1
  %visit = select i1 %alone, i64 %strand_length, i64 {visit}
  %first_strand = select i1 %long, i64 0, i64 {STRANDS}
  br label %visit_start

visit_start:
  %group = phi i64 [%first_strand, %turns], [%next_group, %visit_end]
  %member = phi i64 [0, %turns], [%next_member, %visit_end]
  %along = phi i64 [0, %turns], [%next_along, %visit_end]
  %strand = add i64 %group, %member
  %strand_start = mul i64 %strand, %strand_length
  %first_place = add i64 %strand_start, %along
  %left_over = icmp eq i64 %group, {STRANDS}
  %visit_stop = add i64 %first_place, %visit
  %stop = select i1 %left_over, i64 %turn_count, i64 %visit_stop{_for_sums(kernel, fetch)}
  br label %turn_start

turn_start:
  %place = phi i64 [%first_place, %visit_start], [%next_place, %turn_start]{_for_sums(kernel, accumulate)}
  %element = mul i64 %place, {code.unit}
  %element_ahead = add i64 %element, %prefetch
  %wide_index = add i64 %first_index, %element
  %index = trunc i64 %wide_index to i32
  {code.body}
  %next_place = add nuw nsw i64 %place, 1
  %turns_left = icmp ne i64 %next_place, %stop
  br i1 %turns_left, label %turn_start, label %visit_end

visit_end:{_for_sums(kernel, put_back)}
  %member_after = add i64 %member, 1
  %round_over = icmp eq i64 %member_after, %together
  %next_member = select i1 %round_over, i64 0, i64 %member_after
  %advance = select i1 %round_over, i64 %visit, i64 0
  %along_after = add i64 %along, %advance
  %group_over = icmp eq i64 %along_after, %strand_length
  %next_along = select i1 %group_over, i64 0, i64 %along_after
  %group_step = select i1 %group_over, i64 %together, i64 0
  %next_group = add i64 %group, %group_step
  br i1 %left_over, label %turns_end, label %visit_start

turns_end:
  br i1 %short, label %copy_out, label %segment_end

copy_out:
  {code.copy_out}
  br label %segment_end

segment_end:
  %next_block = add i64 %block, %turn_count
  br label %next_segment

chunk_end:{_for_sums(kernel, store)}
  br label %take_chunk

done:
  ret void
}}
"""


def _finish(kernel: Kernel) -> str:
    """Adds each tensor's partial sums up in order, and counts the step. Every tensor has a chunk."""
    add = """
  %partial_at.# = getelementptr double, ptr %chunk_sums, i64 #
  %sum_at.# = getelementptr double, ptr %job_sums, i64 #
  %partial.# = load double, ptr %partial_at.#
  %stored.# = load double, ptr %sum_at.#
  %so_far.# = select i1 %opens, double 0.0, double %stored.#
  %sum.# = fadd double %so_far.#, %partial.#
  store double %sum.#, ptr %sum_at.#"""
    advance = f"""
  %step_address_at = getelementptr ptr, ptr %address_row, i64 {len(kernel.columns)}
  %step_at = load ptr, ptr %step_address_at
  %step = load double, ptr %step_at
  %increment = uitofp i1 %opens to double
  %next_step = fadd double %step, %increment
  store double %next_step, ptr %step_at"""
    return f"""
define void @finish(ptr %header) #0 {{
start:{_header()}
  br label %chunk_start

chunk_start:
  %chunk = phi i64 [0, %start], [%next_chunk, %chunk_start]{_chunk(kernel)}
  %opens = icmp eq i64 %first, 0
  %job_sums = getelementptr [{len(kernel.rule.sums)} x double], ptr %sums, i64 %job{_for_sums(kernel, add)}
  {advance if kernel.rule.advances else ""}
  %next_chunk = add i64 %chunk, 1
  %chunks_left = icmp slt i64 %next_chunk, %chunk_count
  br i1 %chunks_left, label %chunk_start, label %done

done:
  ret void
}}
"""
