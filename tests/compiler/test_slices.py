"""Slices of channels keep the fast layout, unless the user could see their strides."""

import pytest
import torch
from models import WIDTH, Written, check, images

HALF = WIDTH // 2


def swapped(first, second):
    return torch.cat([second, first + second], 1)


def edited(m, x):
    y = m.a(x)
    y[:, HALF:].mul_(2)
    return m.b(y)


CASES = {
    "chunk": (lambda m, x: m.b(swapped(*m.a(x).chunk(2, 1))), True),
    "split": (lambda m, x: m.b(swapped(*torch.split(m.a(x), [HALF, HALF], 1))), True),
    "index": (lambda m, x: m.b(swapped((y := m.a(x))[:, :HALF], y[:, HALF:])), True),
    "returned": (lambda m, x: m.a(x).chunk(2, 1), False),
    "viewed": (lambda m, x: m.a(x)[:, :HALF].view(len(x), -1).sum(), False),
    "one channel": (lambda m, x: m.b(torch.cat(m.a(x).split([1, WIDTH - 1], 1)[::-1], 1)), False),
    "edited": (edited, True),
}


@pytest.mark.parametrize("name", CASES)
def test_layout_values_and_gradients(device, name):
    body, channels_last = CASES[name]
    first, *_ = check(Written(body).to(device), images(2, WIDTH, 6, 5, device=device, grad=True))
    assert first.epilogue.channels_last == channels_last
