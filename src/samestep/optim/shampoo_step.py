"""The formulas of Shampoo and SOAP, on a batch of blocks that have one shape and one step count."""

from dataclasses import dataclass

import torch
from torch import Tensor

from samestep.optim import kronecker
from samestep.optim.protocol import Group


@dataclass
class Batch:
    """Stacked blocks. The functions below update `m`, `v`, `factors` and `transforms` in place."""

    step: int
    """Counted from 1."""
    g: Tensor
    m: Tensor | None
    v: Tensor | None
    factors: list[Tensor]
    """Empty for blocks that are not preconditioned, like `transforms`."""
    transforms: list[Tensor]


def first_refresh(group: Group) -> int:
    return group["start_preconditioning_step"] or group["precondition_frequency"]


def refreshes(group: Group, step: int) -> bool:
    """Whether this step computes new roots or eigenvectors."""
    return step >= first_refresh(group) and (step - first_refresh(group)) % group["precondition_frequency"] == 0


def shampoo_direction(group: Group, batch: Batch) -> Tensor:
    m_hat, grafted = _first_order(group, batch, batch.g)
    beta = _accumulate(group, batch)
    if not batch.factors or batch.step < first_refresh(group):
        return grafted
    if refreshes(group, batch.step):
        correction, degree = 1 - beta**batch.step if beta < 1 else 1, 2 * len(batch.factors)
        for factor, root in zip(batch.factors, batch.transforms, strict=True):
            root.copy_(kronecker.inverse_root(factor / correction, root, degree, group["matrix_eps"]))
    direction = kronecker.transformed(m_hat, batch.transforms)
    return direction if group["graft"] is None else direction.mul_(_norm(grafted) / _norm(direction))


def soap_direction(group: Group, batch: Batch) -> Tensor:
    """Adam in the eigenbasis, in which `m` and `v` are kept too."""
    bases = batch.transforms if batch.step > first_refresh(group) else []
    _, rotated = _first_order(group, batch, kronecker.transformed(batch.g, bases))
    direction = kronecker.transformed(rotated, (basis.mT for basis in bases))
    # The basis follows the update: in one fitted to this very gradient, Adam would blow its rounding errors up.
    _accumulate(group, batch)
    if batch.factors and refreshes(group, batch.step):
        _change_basis(batch, first=not bases)
    return direction


def _change_basis(batch: Batch, *, first: bool) -> None:
    assert batch.v is not None
    # The moments are copied first: BLAS may round differently at the alignment of another worker's view.
    v, turns = batch.v.clone(), []
    for side, (factor, basis) in enumerate(zip(batch.factors, batch.transforms, strict=True), 1):
        if first:
            new = kronecker.eigenvectors(factor, basis)
        else:
            new, order = kronecker.refined_eigenvectors(factor, basis)
            v = v.movedim(side, -1).take_along_dim(order.view(len(v), *[1] * (v.dim() - 2), -1), -1).movedim(-1, side)
        turns.append(basis.mT @ new)
        basis.copy_(new)
    # The first turn is a large one. Variances follow it as they would if the elements were independent.
    batch.v.copy_(kronecker.transformed(v, map(torch.square, turns)) if first else v)
    if batch.m is not None:
        batch.m.copy_(kronecker.transformed(batch.m.clone(), turns))


def _first_order(group: Group, batch: Batch, g: Tensor) -> tuple[Tensor, Tensor]:
    """Updates the moments, and returns m̂ and the direction of the grafting method."""
    (beta1, beta2), graft = map(float, group["betas"]), group["graft"]
    m_hat = g if batch.m is None else batch.m.lerp_(g, 1 - beta1) / (1 - beta1**batch.step)
    if batch.v is None:
        return m_hat, m_hat
    v = batch.v.addcmul_(g, g) if graft == "adagrad" else batch.v.mul_(beta2).addcmul_(g, g, value=1 - beta2)
    root = v.sqrt().div_((1 - beta2**batch.step) ** 0.5) if graft == "adam" else v.sqrt()
    return m_hat, torch.div(m_hat, root.add_(group["eps"]), out=root)


def _accumulate(group: Group, batch: Batch) -> float:
    beta = float(group["betas"][1] if group["factor_beta"] is None else group["factor_beta"])
    kronecker.accumulate(batch.factors, batch.g, beta)
    return beta


def _norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=tuple(range(1, x.dim())), keepdim=True)
