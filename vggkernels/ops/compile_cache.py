"""Keeps the graphs in PyTorch's compile cache from outliving an upgrade of this package.

That cache knows an operator by its name alone, but stores what our Python made of it: its decomposition, its strides
and its gradient rule.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from vggkernels.runtime.version import DIGEST

TAG = f"+vggkernels-{DIGEST}"


def tagging(on_fake: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo runs an operator's fake kernel before any cache is searched, so that kernel adds our tag to the keys.

    A tag that was set on import would miss other threads, and be lost when a program sets its own.
    """

    @functools.wraps(on_fake)
    def tagged(*arguments: Any, **keywords: Any) -> Any:
        if TAG not in torch.compiler.config.cache_key_tag:
            torch.compiler.config.cache_key_tag += TAG
        return on_fake(*arguments, **keywords)

    return tagged
