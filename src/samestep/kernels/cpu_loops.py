"""The loops of a CPU kernel, in LLVM's language: over chunks, the rows of a chunk, and the blocks of a row."""

from samestep.kernels.cpu_code import DOUBLES, LANES, Code
from samestep.kernels.cpu_compiler import ATTRIBUTES
from samestep.kernels.kernel import Kernel

STRANDS = 3
"""Places of a chunk that are worked on together. A core gets more bandwidth the more streams its prefetcher follows."""
SHORTEST_STRAND = 4096

TABLES = ("chunks", "addresses", "extents", "numbers", "taken", "partial_sums", "sums")
"""Both functions take one array of int64: the next chunk to work on, the number of chunks, then these addresses."""


def source(kernel: Kernel) -> str:
    """A module with two functions. Any number of threads call `run`, and then one calls `finish`."""
    return _run(kernel) + _finish(kernel) + ATTRIBUTES


def _for_sums(kernel: Kernel, text: str) -> str:
    return "".join(text.replace("#", str(n)) for n in range(len(kernel.rule.sums)))


def _header() -> str:
    tables = "".join(
        f"""
  %{name}_at = getelementptr i64, ptr %header, i64 {place}
  %{name} = load ptr, ptr %{name}_at"""
        for place, name in enumerate(TABLES, 2)
    )
    return f"""
  %chunk_count_at = getelementptr i64, ptr %header, i64 1
  %chunk_count = load i64, ptr %chunk_count_at{tables}"""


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
    carry = f"\n  %sum_carried.# = phi {DOUBLES} [zeroinitializer, %chunk_start], [%sum_after.#, %segment_end]"
    accumulate = f"\n  %sum_before.# = phi {DOUBLES} [%sum_carried.#, %turns], [%sum_after.#, %turn_start]"
    store = f"""
  %total.# = call double @llvm.vector.reduce.fadd.v{LANES}f64(double 0.0, {DOUBLES} %sum_carried.#)
  %total_at.# = getelementptr double, ptr %chunk_sums, i64 #
  store double %total.#, ptr %total_at.#"""
    return f"""
define void @run(ptr %header) #0 {{
start:{_header()}
  {code.entry}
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
  {code.tensor}
  br label %next_segment

next_segment:
  %block = phi i64 [%first, %chunk_start], [%next_block, %segment_end]{_for_sums(kernel, carry)}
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

; A long segment is cut into strands, which the turns visit in rotation. What is left over comes last.
turns:
  %long = icmp uge i64 %turn_count, {SHORTEST_STRAND * STRANDS // code.unit}
  %even_share = udiv i64 %turn_count, {STRANDS}
  %strand_length = select i1 %long, i64 %even_share, i64 0
  %woven_turns = mul i64 %strand_length, {STRANDS}
  br label %turn_start

turn_start:
  %turn = phi i64 [0, %turns], [%next_turn, %turn_start]{_for_sums(kernel, accumulate)}
  %strand = urem i64 %turn, {STRANDS}
  %along_strand = udiv i64 %turn, {STRANDS}
  %strand_start = mul i64 %strand, %strand_length
  %woven_place = add i64 %strand_start, %along_strand
  %woven = icmp ult i64 %turn, %woven_turns
  %place = select i1 %woven, i64 %woven_place, i64 %turn
  %element = mul i64 %place, {code.unit}
  %wide_index = add i64 %first_index, %element
  %index = trunc i64 %wide_index to i32
  {code.body}
  %next_turn = add nuw nsw i64 %turn, 1
  %turns_left = icmp ne i64 %next_turn, %turn_count
  br i1 %turns_left, label %turn_start, label %turns_end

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
    """Adds each tensor's partial sums up in order, counts the step, and rewinds. Every tensor has a chunk."""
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
  store i64 0, ptr %header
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
