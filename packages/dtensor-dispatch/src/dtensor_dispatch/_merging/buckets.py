"""Summing tensors over ranks, in place and in buckets of bounded size."""

from collections.abc import Iterator

import torch

from .. import _torch
from .._torch import merging
from . import choice


def sum_over(terms: list[torch.Tensor], mesh: _torch.DeviceMesh, mesh_dims: tuple[int, ...]) -> None:
    """They have one dtype and one device."""
    choice.agree(mesh)
    for bucket in _buckets(terms):
        _sum(bucket, mesh, mesh_dims)


def _buckets(terms: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket: list[torch.Tensor] = []
    size = 0
    for term in terms:
        if bucket and size + term.nbytes > choice.BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(term)
        size += term.nbytes
    yield bucket


def _sum(terms: list[torch.Tensor], mesh: _torch.DeviceMesh, mesh_dims: tuple[int, ...]) -> None:
    if len(terms) == 1 and terms[0].is_contiguous():
        for mesh_dim in mesh_dims:
            merging.sum_in_place(terms[0].view(-1), mesh, mesh_dim)
        return
    sizes = [term.numel() for term in terms]
    flat = terms[0].new_empty(sum(sizes))
    pieces = [piece.view(term.shape) for piece, term in zip(flat.split(sizes), terms, strict=True)]
    merging.copy_each(pieces, terms)
    _sum([flat], mesh, mesh_dims)
    merging.copy_each(terms, pieces)
