"""What happens around each call of a sharded module, or of a submodule that the script calls directly.

FSDP's two forward hooks are called from here, not by the module, so that we choose when they run and what they see.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from samestep.nested import map_leaves, tensors_in
from samestep.tensors import fingerprint
from samestep.torch_private import (
    FSDPHooks,
    base_of,
    gradient_hooks,
    never_compiled,
    next_node_number,
    node_number,
    own_parameter,
    version,
)
from samestep.workers import Workers

Place = tuple[nn.Module, str]


class Unit:
    """One module that FSDP shards, and the parameters that are its own and no inner unit's."""

    def __init__(self, module: Any, name: str, places: list[Place]) -> None:
        self.module, self.name, self.places = module, name, places
        self.hooks = FSDPHooks(module)
        self.shards: dict[Tensor, Tensor] = {}
        """For each whole parameter, which has memory only while the unit runs, its shard."""
        self.has_begun = False
        """Whether the running backward pass has reached it."""
        self.is_held = False
        """Whether it stays whole until the update."""
        self.signal: Tensor | None = None
        """With `bitwise`: FSDP reduces the unit's gradients when a backward pass reaches this."""

    @property
    def is_whole(self) -> bool:
        return not isinstance(own_parameter(*self.places[0]), DTensor)

    def versions(self) -> int:
        return sum(map(version, self.shards.values()))

    def hold(self, is_held: bool) -> None:
        self.is_held = is_held
        self.module.set_reshard_after_backward(not is_held, recurse=False)

    def parts(self) -> Iterator[nn.Module]:
        """The submodules that cannot run without its weights."""
        owners = {module for module, _ in self.places}
        for part in self.module.modules():
            if part is not self.module and not owners.isdisjoint(part.modules()):
                yield part


class Tied(torch.autograd.Function):
    """`value`, with edges in the graph to `others`, along which no gradient goes."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, on_backward: Callable[[], None] | None, *others: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.on_backward, ctx.others = on_backward, len(others)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        if ctx.on_backward is not None:
            ctx.on_backward()
        return gradients[0], None, *[None] * ctx.others


class Listener(NamedTuple):
    """What `Calls` asks of the owner of the gradients."""

    is_checking: Callable[[], bool]
    is_in_backward: Callable[[], bool]
    reached: Callable[[Unit, int], None]
    """A backward pass is at a unit's output, which was made from weights of these `versions`."""
    written: Callable[[Tensor], None]
    """A forward pass wrote to the whole parameter of this shard."""
    asked: Callable[[], None]
    """A backward pass wants the gradient of the shards themselves."""


class Calls:
    """The calls of one engine's units."""

    def __init__(self, workers: Workers, bitwise: bool, listener: Listener) -> None:
        self.workers, self.bitwise, self.listener = workers, bitwise, listener
        self.depth = 0

    def watch(self, units: Sequence[Unit]) -> None:
        """Takes over from FSDP's hooks. `units` are one model's, and the last is the model itself."""
        for unit in units:
            unit.hooks.take_off()
            for module in (unit.module, *unit.parts()):
                if not isinstance(module, torch.jit.ScriptModule):  # Which takes no hooks.
                    door = _Door(self, unit, units)
                    enter = door.enter if module is unit.module else door.enter_if_sharded
                    module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                    module.register_forward_hook(door.leave_if_entered, always_call=True)

    def wake(self, unit: Unit) -> Tensor:
        """Gathers a unit, and returns a tensor at which a backward pass makes FSDP take the unit to be part of it."""
        unit.hooks.before(unit.module, (), {})
        token = unit.hooks.after(unit.module, (), _token(self.workers.device).clone())
        unit.module.unshard()
        return token


class _Call(NamedTuple):
    first_node: int
    fingerprints: dict[Tensor, int]


class _Door:
    """The hooks of one module through which a unit may be entered."""

    def __init__(self, calls: Calls, unit: Unit, units: Sequence[Unit]) -> None:
        self._calls, self._unit, self._units = calls, unit, units
        self._open: list[_Call | None] = []

    def enter_if_sharded(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        if not self._unit.is_whole:
            return self.enter(module, args, kwargs)
        if self._open:
            self._open.append(None)  # The module calls itself.
        return None

    def leave_if_entered(self, module: nn.Module, args: Any, output: Any) -> Any:
        return self._leave(args, output) if self._open else None

    @never_compiled
    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        calls, unit = self._calls, self._unit
        self._units[-1].hooks.make_root()  # Or FSDP takes the first module called for the model.
        call = _Call(next_node_number(), {})
        self._open.append(call)
        calls.depth += 1
        if not calls.bitwise:
            args, kwargs = unit.hooks.before(unit.module, args, kwargs)
        else:
            # FSDP puts a node on the arguments, to learn when the unit's backward pass is over. That would change the
            # order in which their gradients are added. So it gets a token, which `engine.backward` ties to the loss:
            # autograd runs later nodes first, so the token's comes after all of this call's, and of any further one.
            (token,), _ = unit.hooks.before(unit.module, (_token(calls.workers.device),), {})
            if unit.signal is None and token.grad_fn is not None and not calls.listener.is_in_backward():
                unit.signal = token
        if calls.listener.is_checking():
            call.fingerprints.update({whole: fingerprint(whole) for whole in unit.shards})
        return args, kwargs

    @never_compiled
    def _leave(self, args: Any, output: Any) -> Any:
        calls, unit, call = self._calls, self._unit, self._open.pop()
        if call is None:
            return None
        calls.depth -= 1
        for whole, known in call.fingerprints.items():
            if fingerprint(whole) != known:
                calls.listener.written(unit.shards[whole])
        made = _made_since(call.first_node, output) if torch.is_grad_enabled() else []
        if made:
            versions = unit.versions()
            for tensor in made:
                tensor.register_hook(lambda _: calls.listener.reached(unit, versions))
        if unit.hooks.casts_output:
            output = unit.hooks.after(unit.module, args, output)
        else:
            unit.hooks.after(unit.module, args, made)
        if unit.is_held:
            unit.module.unshard()
        if not calls.bitwise:  # There the cache must stay: it decides how a weight's two uses are added up.
            torch.clear_autocast_cache()
        if calls.depth or calls.listener.is_in_backward():
            return output
        calls.workers.read_announcement()  # Or the script could get a result of weights that others never sent.
        return self._tied_to_shards(output) if made and not calls.bitwise else output

    def _tied_to_shards(self, output: Any) -> Any:
        """The script sees shards, which are not in the graph. This lets us say so, if it asks for their gradient."""
        # A shard with a hook of the script's is left out, since autograd would call that with no gradient.
        shards = [shard for unit in self._units for shard in unit.shards.values() if not hooks_of(shard)]
        anchor = Tied.apply(torch.empty(0, device=self._calls.workers.device), self._calls.listener.asked, *shards)
        tied: dict[Tensor, Tensor] = {}

        def tie(tensor: Tensor) -> Tensor:
            if tensor.grad_fn is not None and tensor not in tied:
                tied[tensor] = Tied.apply(tensor, None, anchor)
            return tied.get(tensor, tensor)

        return map_leaves(tie, output, torch.is_tensor)


def hooks_of(shard: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    """What the script has registered with `register_hook`. The first is ours."""
    return gradient_hooks(shard)[1:]


def _token(device: torch.device) -> Tensor:
    return torch.empty(0, device=device, requires_grad=True)


def _made_since(first_node: int, output: Any) -> list[Tensor]:
    """Where a backward pass enters a call. For a view that is its base, whose hooks survive a change in place."""

    def is_new(tensor: Tensor | None) -> bool:
        return tensor is not None and tensor.grad_fn is not None and node_number(tensor.grad_fn) >= first_node

    views = ((each, base_of(each)) for each in tensors_in(output) if is_new(each))
    made = [base if base is not None and is_new(base) else each for each, base in views]
    # A view that is left is of an argument. It needs no weights, and FSDP would warn of it.
    return [each for each in made if base_of(each) is None] or made
