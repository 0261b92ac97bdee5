"""What `engine.prepare_ema` returns: swaps a moving average into its model, and out again."""

from collections.abc import Container, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from samestep.checkpoint.layout import plain_key
from samestep.optim.core import shards
from samestep.optim.core.state import REST
from samestep.parallel.strategy import Strategy
from samestep.parallel.sums import indices_of
from samestep.tensors import fingerprint
from samestep.torch_private import is_saved_buffer
from samestep.training.average import Average
from samestep.training.machine import StepMachine


class EMA:
    """An exponential moving average of a model's weights, which `engine.step` updates and checkpoints hold."""

    def __init__(self, name: str, model: nn.Module, average: Average, strategy: Strategy, machine: StepMachine) -> None:
        self._name, self._model, self._average, self._strategy, self._machine = name, model, average, strategy, machine

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A block in which the model has the averaged weights, to evaluate or export it. It cannot train or save.

        Afterwards its weights and buffers are as before, to the bit, whatever the block did to them. Until then it
        takes the memory of one more copy of the trained weights. Under `"zero"` and `"fsdp"`, all workers enter it.
        """
        sharding = self._strategy.sharding
        indices = indices_of(self._average.taken_in)
        if any(sharding.parameters[index] in sharding.rows for index in indices):
            self._check_workers_are_free()
        self._strategy.reshard()
        storages = self._average.storages()
        buffers = [
            (module, key, buffer, buffer.clone())
            for module in self._model.modules()
            for key, buffer in module.named_buffers(recurse=False)
            if is_saved_buffer(module, key)
        ]
        # Whole weights, so that leaving needs no other worker: an exception may have reached only this one.
        live = [sharding.parameters[index] for index in indices]
        live += [storage.values[REST] for storage in storages if REST in storage.values]
        kept = [(tensor, tensor.clone()) for tensor in (shards.local(each).detach() for each in live)]
        try:
            with torch.no_grad():
                for storage in storages:
                    average = shards.local(storage.values["average"])
                    storage.write_weight(average) if REST in storage.values else storage.weight.copy_(average)
                self._strategy.gradients.publish(indices)
            torch.clear_autocast_cache()
            with self._machine.average_applied(self._name):
                yield
        finally:
            self._strategy.reshard()
            for tensor, before in kept:
                tensor.copy_(before)
            for module, key, buffer, before in buffers:
                setattr(module, key, buffer)
                if fingerprint(buffer) != fingerprint(before):  # Some, such as an expanded view, cannot be written.
                    buffer.data.copy_(before)
            torch.clear_autocast_cache()

    def _check_workers_are_free(self) -> None:
        """Sharing out the average takes collectives, which must not come between those of a backward pass."""
        machine, peers = self._machine, self._strategy.peers
        if machine.in_micro_batch or any(peers.exchange("ema.applied", machine.holds_gradients)):
            raise RuntimeError(
                f"each worker has only a part of the moving average {self._name!r}, so applied() needs them all: enter "
                "it before `for batch in step` or after engine.step, or prepare the optimizer with shard_state=False"
            )


def parameters_to_average(model: nn.Module, prepared: Container[Tensor]) -> dict[str, Tensor]:
    """A prepared model's parameters, or those of a part of one, by their keys."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"prepare_ema needs a torch.nn.Module, not {type(model).__name__}")
    parameters: dict[str, Tensor] = {plain_key(model, key): each for key, each in model.named_parameters()}
    if not parameters:
        raise ValueError(f"this {type(model).__name__} has no parameters to average: pass the model that trains")
    for key in (key for key, parameter in parameters.items() if parameter not in prepared):
        raise ValueError(
            f"{key} belongs to no prepared model: pass prepare_ema what engine.prepare_model returned, not a copy of it"
        )
    return parameters
