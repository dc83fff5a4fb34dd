"""Ways to lay a tensor of four dimensions out in memory, each of which keeps its values."""

import torch


def permuted(*order):
    def lay_out(x):
        return x.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])

    return lay_out


def within_nan(margins, step=1):
    """Cuts the tensor out of a larger one that is NaN everywhere else."""

    def lay_out(x):
        sizes = [size * step + 2 * margin for size, margin in zip(x.shape, margins, strict=True)]
        cut = [slice(margin, margin + size * step, step) for size, margin in zip(x.shape, margins, strict=True)]
        return x.new_full(sizes, torch.nan)[tuple(cut)].copy_(x)

    return lay_out


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


LAYOUTS = {
    "heads and tokens swapped": permuted(0, 2, 1, 3),
    "batch second": permuted(1, 0, 2, 3),
    "batch third": permuted(2, 1, 0, 3),
    "channels not last": permuted(0, 1, 3, 2),
    "sliced": within_nan((1, 2, 3, 8)),
    "sliced off alignment": within_nan((0, 0, 0, 3)),
    "every other": within_nan((0, 0, 0, 0), step=2),
    "misaligned": misaligned,
}
