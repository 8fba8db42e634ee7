"""PyTorch's private names live in one file, and the installed PyTorch has them all."""

import ast
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from vggkernels import _torch

PACKAGE = Path(_torch.__file__).parent
NOT_PYTORCHS = {"_replace", "_make", "_fields", "_asdict", "_field_defaults"}  # of named tuples


@pytest.mark.parametrize("name", _torch.NAMES)
def test_pytorch_has_the_name(name):
    if ":_cuda_" in name and torch.version.cuda is None:
        pytest.skip("only a CUDA build of PyTorch has it")
    module, _, attribute = name.partition(":")
    owner, _, last = attribute.rpartition(".")
    assert hasattr(pkgutil.resolve_name(f"{module}:{owner}"), last or "__name__")


def test_a_compiled_module_is_known_by_its_attribute():
    assert _torch.is_compiled(torch.compile(torch.nn.ReLU(), backend="eager"))
    assert not _torch.is_compiled(torch.nn.ReLU())


def test_the_import_needs_neither_dynamo_nor_any_one_name():
    program = (
        "import sys, torch, torch._compile; del torch._C._has_storage, torch._compile._disable_dynamo;"
        "import vggkernels; assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def private_names(source):
    """Those imported from torch, spelled in a string, or read from an object that is neither `self` nor ours."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = (f"{getattr(node, 'module', '')}.{each.name}".lstrip(".") for each in node.names)
            yield from (path for path in paths if re.match(r"torch\b.*\._[^_]", path))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(r"\btorch[\w.]*\._[^_]\w*", node.value)
        elif isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr) and node.attr not in NOT_PYTORCHS:
            owner = ast.unparse(node.value)
            if owner not in ("self", "cls", "torch.ops.vggkernels"):
                yield f"{owner}.{node.attr}"


@pytest.mark.parametrize(
    "source",
    ["torch._C.f()", "x._version", "from torch.utils._pytree import f", "from torch import _C", "'torch._dynamo'"],
)
def test_a_private_name_is_found(source):
    assert list(private_names(source))


def test_no_other_file_has_a_private_name():
    found = {
        str(path.relative_to(PACKAGE)): names
        for path in PACKAGE.rglob("*.py")
        if path.name != "_torch.py" and (names := list(private_names(path.read_text(encoding="utf-8"))))
    }
    assert not found
