"""Ways for an operand to lie in memory that a dense tensor does not show."""

import torch

VIEWS = {
    "channel slice": lambda t: t[:, 8:24],
    "odd channel slice": lambda t: t[:, 3:19],
    "every other channel": lambda t: t[:, ::2],
    "crop": lambda t: t[1:, :16, 2:-1, 1:-3],
    "every other pixel": lambda t: t[:, :16, ::2, ::2],
    "transpose": lambda t: t[:, :16].transpose(2, 3),
    "repeated image": lambda t: t[:1, :16].expand(3, -1, -1, -1),
    "repeated channel": lambda t: t[:, :1].expand(-1, 16, -1, -1),
    "repeated row": lambda t: t[:, :16, :1].expand(-1, -1, 7, -1),
}


def among_nans(tensor, view):
    """The view of a copy in which everything else is NaN, so that a read outside it shows."""
    copy = torch.full_like(tensor, torch.nan)
    index = view(torch.arange(tensor.numel(), device=tensor.device).as_strided(tensor.shape, tensor.stride()))
    copy.as_strided((tensor.numel(),), (1,))[index] = view(tensor)
    return view(copy)


def shifted(tensor):
    """The same values and strides, one element into a buffer."""
    buffer = tensor.new_full((tensor.numel() + 2,), torch.nan)
    return buffer.as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)
