"""Layers that PyTorch shares between processes. A program on the stand-in has only one."""

from __future__ import annotations

from typing import Any

from gradloom.nn.module import Module
from gradloom.nn.norms import _BatchNorm

__all__ = ["SyncBatchNorm"]


class SyncBatchNorm(_BatchNorm):
    """Batch normalisation of any rank."""

    _ranks = (2, 3, 4, 5)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        *placement: Any,
        **options: Any,
    ) -> None:
        settings = num_features, eps, momentum, affine, track_running_stats
        super().__init__(*settings, *placement, **options)
        self.process_group = process_group

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: Any = None) -> Module:
        """With one of these, over the same tensors, in place of each batch norm."""
        children = list(module.named_children())
        if isinstance(old := module, _BatchNorm):
            settings = old.num_features, old.eps, old.momentum, old.affine, old.track_running_stats
            module = SyncBatchNorm(*settings, process_group).train(old.training)
            for name in (*module._parameters, *module._buffers):
                setattr(module, name, getattr(old, name))
        for name, child in children:
            module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return module
