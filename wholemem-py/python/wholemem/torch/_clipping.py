"""Scaling sparse and dense gradients to one norm."""

import torch


def _squares_of(gradient: torch.Tensor) -> torch.Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    wide = torch.promote_types(values.dtype, torch.float32)
    norm: torch.Tensor = torch.linalg.vector_norm(values, dtype=wide)
    return norm.double().square()


def clip(
    max_norm: float,
    sparse_squares: list[torch.Tensor],
    sparse: list[torch.Tensor],
    dense: list[torch.Tensor],
) -> torch.Tensor:
    """Scales as `torch.nn.utils.clip_grad_norm_` does, and gives the norm. Nothing waits."""
    device = sparse_squares[0].device
    squares = [*sparse_squares, *map(_squares_of, dense)]
    norm = torch.stack([each.to(device) for each in squares]).sum().sqrt().float()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for gradient in (*sparse, *dense):
        gradient.mul_(factor.to(gradient.device))
    return norm
