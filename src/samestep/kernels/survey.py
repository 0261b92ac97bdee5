"""Reads the address and layout of many tensors at once, before every launch.

From Python that costs a microsecond for each tensor, which is more than updating a small one. So a compiled loop asks
torch's stable C interface instead, wherever that is found and gives the answers that Python does.
"""

import ctypes
import os
from collections.abc import Callable, Hashable
from functools import cache

import numpy as np
import torch
from torch import Tensor

_Survey = tuple[Hashable, np.ndarray]

_FIELDS = {"dtype": "i32", "device_type": "i32", "device_index": "i32", "dim": "i64"}
_GETTERS = ("layout", *_FIELDS, "sizes", "strides", "data_ptr")
_ARGUMENTS = ("hash", "list", "count", "addresses", "tensor_class", "parameter_class", "item", *_GETTERS)
_MULTIPLIER = 0x9E3779B97F4A7C15 - (1 << 64)


def survey(tensors: list[Tensor]) -> _Survey:
    """A value that changes with any tensor's class, type, device, shape or strides, and each one's address."""
    compiled = _compiled()
    return (compiled and compiled(tensors)) or _in_python(tensors)


def _in_python(tensors: list[Tensor]) -> _Survey:
    dense = [isinstance(tensor, Tensor) and tensor.layout == torch.strided for tensor in tensors]
    if not all(dense):
        return tuple(dense), np.zeros(len(tensors), np.int64)
    layouts = tuple((type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride()) for tensor in tensors)
    return layouts, np.array([tensor.data_ptr() for tensor in tensors], np.int64)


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
    """It stores a hash of the layouts in its first argument, or leaves 0 there if it meets anything unusual."""
    arguments = "".join(
        f"\n  %{name}.at = getelementptr ptr, ptr %arguments, i64 {place}"
        f"\n  %{name} = load {'i64' if name in ('hash', 'count') else 'ptr'}, ptr %{name}.at"
        for place, name in enumerate(_ARGUMENTS)
    )
    # The loop is bound by cache misses, so it asks for a later tensor's record in advance.
    prefetches = "".join(
        f"\n  %line.{offset} = getelementptr i8, ptr %record, i64 {offset}"
        f"\n  call void @llvm.prefetch.p0(ptr %line.{offset}, i32 0, i32 3, i32 1)"
        for offset in range(0, 256, 64)
    )
    fields, previous = "", "%running"
    for name, type in _FIELDS.items():
        widen = "bitcast" if type == "i64" else "zext"
        fields += f"{_get(name, type)}\n  %{name}.word = {widen} {type} %{name}.value to i64"
        fields, previous = fields + _mix(f"{name}.hash", previous, f"%{name}.word"), f"%{name}.hash"
    return f"""
define void @survey(ptr %arguments) {{
start:{arguments}
  %answer = alloca i64
  br label %next_tensor
next_tensor:
  %index = phi i64 [0, %start], [%next_index, %next_dim]
  %running = phi i64 [1, %start], [%shape_hash, %next_dim]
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
  br i1 %dense, label %read, label %give_up
read:{fields}{_get("sizes", "ptr")}{_get("strides", "ptr")}{_get("data_ptr", "i64")}
  %address_at = getelementptr i64, ptr %addresses, i64 %index
  store i64 %data_ptr.value, ptr %address_at
  %next_index = add i64 %index, 1
  %shape_error = or i32 %sizes.error, %strides.error
  %error = or i32 %shape_error, %data_ptr.error
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %give_up, label %next_dim
next_dim:
  %axis = phi i64 [0, %read], [%next_axis, %read_dim]
  %shape_hash = phi i64 [{previous}, %read], [%with_stride, %read_dim]
  %dims_over = icmp eq i64 %axis, %dim.value
  br i1 %dims_over, label %next_tensor, label %read_dim
read_dim:
  %size_at = getelementptr i64, ptr %sizes.value, i64 %axis
  %stride_at = getelementptr i64, ptr %strides.value, i64 %axis
  %size = load i64, ptr %size_at
  %stride = load i64, ptr %stride_at
  {_mix("with_size", "%shape_hash", "%size")}{_mix("with_stride", "%with_size", "%stride")}
  %next_axis = add i64 %axis, 1
  br label %next_dim
done:
  store i64 %running, ptr %arguments
  ret void
give_up:
  ret void
}}
"""


@cache
def _compiled() -> Callable[[list[Tensor]], _Survey | None] | None:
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

    def compiled(tensors: list[Tensor]) -> _Survey | None:
        addresses = (ctypes.c_int64 * len(tensors))()
        arguments = make_arguments(0, id(tensors), len(tensors), ctypes.addressof(addresses), *constants)
        function(arguments)
        return (arguments[0], np.frombuffer(memoryview(addresses), np.int64)) if arguments[0] else None

    answer = compiled([probe])
    return compiled if answer and answer[1][0] == probe.data_ptr() else None
