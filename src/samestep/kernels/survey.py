"""Reads the address and layout of many tensors at once, before every launch.

From Python that costs a microsecond for each tensor, which is more than updating a small one. So a compiled loop asks
torch's stable C interface instead, wherever that is found and gives the answers that Python does.
"""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_FIELDS = {"dtype": "i32", "device_type": "i32", "device_index": "i32", "dim": "i64"}
_GETTERS = ("layout", *_FIELDS, "storage_size", "sizes", "strides", "data_ptr")
_ARGUMENTS = ("read", "list", "count", "results", "tensor_class", "parameter_class", "item", *_GETTERS)
_MULTIPLIER = 0x9E3779B97F4A7C15 - (1 << 64)
ORDINARY = (Tensor, torch.nn.Parameter)


class Survey(NamedTuple):
    """An int64 for each tensor."""

    layouts: np.ndarray
    """A hash of its class, type, device, shape and strides, and of whether it has any memory."""
    addresses: np.ndarray


def survey(tensors: list[Any]) -> Survey:
    compiled = _compiled()
    return (compiled and compiled(tensors)) or Survey(*np.array([*map(_in_python, tensors)], np.int64).reshape(-1, 2).T)


def _in_python(tensor: Any) -> tuple[int, int]:
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        return 0, 0
    kind = None if type(tensor) in ORDINARY and tensor.untyped_storage().nbytes() else type(tensor)
    return hash((kind, tensor.dtype, tensor.device, tensor.shape, tensor.stride())), tensor.data_ptr()


def _mix(name: str, previous: str, word: str) -> str:
    return f"""
  %{name}.rotated = call i64 @llvm.fshl.i64(i64 {previous}, i64 {previous}, i64 29)
  %{name}.joined = xor i64 %{name}.rotated, {word}
  %{name} = mul i64 %{name}.joined, {_MULTIPLIER}"""


def _get(getter: str, type: str) -> str:
    return f"""
  %{getter}.error = call i32 %{getter}(ptr %this.handle, ptr %answer)
  %{getter}.value = load {type}, ptr %answer"""


def _item(name: str, index: str, handle_offset: int) -> str:
    return f"""
  %{name} = call ptr %item(ptr %list, i64 {index})
  %{name}.class_at = getelementptr i8, ptr %{name}, i64 {object.__basicsize__ - 8}
  %{name}.class = load ptr, ptr %{name}.class_at
  %{name}.is_tensor = icmp eq ptr %{name}.class, %tensor_class
  %{name}.is_parameter = icmp eq ptr %{name}.class, %parameter_class
  %{name}.ordinary = or i1 %{name}.is_tensor, %{name}.is_parameter
  %{name}.handle = getelementptr i8, ptr %{name}, i64 {handle_offset}"""


def _source(handle_offset: int, strided: int) -> str:
    """It fills `results` with the layouts, then the addresses, and sets `read` unless it meets anything unusual."""
    arguments = "".join(
        f"\n  %{name}.at = getelementptr ptr, ptr %arguments, i64 {place}"
        f"\n  %{name} = load {'i64' if name in ('read', 'count') else 'ptr'}, ptr %{name}.at"
        for place, name in enumerate(_ARGUMENTS)
    )
    # The loop is bound by cache misses, so it asks for a later tensor's record in advance.
    prefetches = "".join(
        f"\n  %line.{offset} = getelementptr i8, ptr %record, i64 {offset}"
        f"\n  call void @llvm.prefetch.p0(ptr %line.{offset}, i32 0, i32 3, i32 1)"
        for offset in range(0, 256, 64)
    )
    fields, previous = "", "%has_memory.word"
    for name, type in _FIELDS.items():
        widen = "bitcast" if type == "i64" else "zext"
        fields += f"{_get(name, type)}\n  %{name}.word = {widen} {type} %{name}.value to i64"
        fields, previous = fields + _mix(f"{name}.hash", previous, f"%{name}.word"), f"%{name}.hash"
    return f"""
define void @survey(ptr %arguments) {{
start:{arguments}
  %answer = alloca i64
  %addresses = getelementptr i64, ptr %results, i64 %count
  br label %next_tensor
next_tensor:
  %index = phi i64 [0, %start], [%next_index, %tensor_read]
  %finished = icmp eq i64 %index, %count
  br i1 %finished, label %done, label %check_class
check_class:
  %further = add i64 %index, 6
  %final = sub i64 %count, 1
  %ahead = call i64 @llvm.umin.i64(i64 %further, i64 %final){_item("later", "%ahead", handle_offset)}
  %record_at = select i1 %later.ordinary, ptr %later.handle, ptr %arguments
  %record = load ptr, ptr %record_at{prefetches}{_item("this", "%index", handle_offset)}
  br i1 %this.ordinary, label %check_layout, label %give_up
check_layout:{_get("layout", "i32")}
  %dense = icmp eq i32 %layout.value, {strided}
  br i1 %dense, label %read_fields, label %give_up
read_fields:{_get("storage_size", "i64")}
  %has_memory = icmp ne i64 %storage_size.value, 0
  %has_memory.word = select i1 %has_memory, i64 {_MULTIPLIER}, i64 {_MULTIPLIER >> 7}
  {fields}{_get("sizes", "ptr")}{_get("strides", "ptr")}{_get("data_ptr", "i64")}
  %address_at = getelementptr i64, ptr %addresses, i64 %index
  store i64 %data_ptr.value, ptr %address_at
  %next_index = add i64 %index, 1
  %shape_error = or i32 %sizes.error, %strides.error
  %error = or i32 %shape_error, %data_ptr.error
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %give_up, label %next_dim
next_dim:
  %axis = phi i64 [0, %read_fields], [%next_axis, %read_dim]
  %shape_hash = phi i64 [{previous}, %read_fields], [%with_stride, %read_dim]
  %dims_over = icmp eq i64 %axis, %dim.value
  br i1 %dims_over, label %tensor_read, label %read_dim
read_dim:
  %size_at = getelementptr i64, ptr %sizes.value, i64 %axis
  %stride_at = getelementptr i64, ptr %strides.value, i64 %axis
  %size = load i64, ptr %size_at
  %stride = load i64, ptr %stride_at
  {_mix("with_size", "%shape_hash", "%size")}{_mix("with_stride", "%with_size", "%stride")}
  %next_axis = add i64 %axis, 1
  br label %next_dim
tensor_read:
  %layout_at = getelementptr i64, ptr %results, i64 %index
  store i64 %shape_hash, ptr %layout_at
  br label %next_tensor
done:
  store i64 1, ptr %arguments
  ret void
give_up:
  ret void
}}
"""


@cache
def _compiled() -> Callable[[list[Any]], Survey | None] | None:
    from samestep.kernels.cpu_compiler import Library

    probe = torch.empty(3, 2, device="cpu")[1:]
    # The C interface takes the address of the word in a Python tensor that points to torch's own record of it.
    words = list((ctypes.c_size_t * (Tensor.__basicsize__ // 8)).from_address(id(probe)))
    try:
        shim = ctypes.CDLL("torch_cpu.dll" if os.name == "nt" else torch._C.__file__)
        functions = [ctypes.pythonapi.PyList_GetItem, *(shim[f"aoti_torch_get_{name}"] for name in _GETTERS)]
        library = Library(_source(8 * words.index(probe._cdata), shim.aoti_torch_layout_strided()))
    except (AttributeError, OSError, ValueError):
        return None
    pointers = [ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions]
    constants = [id(Tensor), id(torch.nn.Parameter), *pointers]
    function, make_arguments = library.function("survey", hold_gil=True), ctypes.c_uint64 * len(_ARGUMENTS)

    def compiled(tensors: list[Any]) -> Survey | None:
        results = np.empty((2, len(tensors)), np.int64)
        arguments = make_arguments(0, id(tensors), len(tensors), results.ctypes.data, *constants)
        function(arguments)
        return Survey(results[0], results[1]) if arguments[0] else None

    answer = compiled([probe])
    return compiled if answer and answer.addresses[0] == probe.data_ptr() else None
