"""Finds a model's blocks: the modules whose weights are gathered, or filled in, together."""

from collections import Counter
from collections.abc import Iterator

from torch import nn


def blocks_of(model: nn.Module, classes: tuple[type, ...] | None) -> list[nn.Module]:
    """The modules to shard on their own, inner ones first. One that shares a parameter stays with the whole."""

    def is_block(parent: nn.Module, child: nn.Module) -> bool:
        if classes is not None:
            return isinstance(child, classes)
        return isinstance(parent, nn.ModuleList | nn.Sequential) and type(child).forward is not nn.Module.forward

    def search(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            # Named classes may be nested in each other. A block that was found in a list is taken whole.
            if classes is not None or not is_block(module, child):
                yield from search(child)
            if is_block(module, child):
                yield child

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    found = {block: uses(block) for block in search(model)}
    return [block for block, own in found.items() if own and all(everywhere[key] == own[key] for key in own)]
