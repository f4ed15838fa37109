"""What PyTorch's libraries need before they can be imported beside its CPU build."""

import torch


def mend_torchvision():
    """torchvision's wheel cannot load its native ops there. It then fails to import for want of
    two of them, and takes transformers with it. Their names are enough."""
    if torch.__version__.endswith("+cpu"):
        for name in ("nms", "qnms"):
            schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
            torch.library.define(f"torchvision::{name}", schema)
