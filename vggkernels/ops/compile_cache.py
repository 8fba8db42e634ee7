"""Keeps the graphs in PyTorch's compile cache from outliving an upgrade of this package.

That cache knows an operator by its name alone, but stores what our Python made of it: its decomposition, its strides
and its gradient rule.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

PACKAGE = Path(__file__).parents[1]


def _digest_of_sources() -> str:
    """The version would not do, since every commit between two releases has the same one."""
    sources = b"".join(path.read_bytes() for path in sorted(PACKAGE.rglob("*.py")))
    return hashlib.blake2b(sources, digest_size=8).hexdigest()


TAG = f"+vggkernels-{_digest_of_sources()}"  # read on import, before an upgrade can change the files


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
