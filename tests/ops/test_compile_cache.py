"""PyTorch's compile cache keeps a graph of our operators until our code changes, and no longer."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import vggkernels

PACKAGE = Path(vggkernels.__file__).parent

# It compiles in another thread than the one that imports us, and sets a tag of its own.
PROGRAM = """
import json, torch, vggkernels as vk
from concurrent.futures import ThreadPoolExecutor
from torch._dynamo.utils import counters

def main():
    torch.compiler.config.cache_key_tag = "mine"
    output = torch.compile(vk.conv2d, fullgraph=True)(torch.ones(1, 2, 3, 3), torch.ones(1, 2, 3, 3))
    hits = counters["aot_autograd"]["autograd_cache_hit"]
    print(json.dumps([output.item(), hits, torch.compiler.config.cache_key_tag.startswith("mine")]))

ThreadPoolExecutor().submit(main).result()
"""

# The operator keeps its name, its schema and its caller, and the package keeps its version.
UPGRADE = """
_old_run = call.run
call.run = lambda layer, input, *rest: _old_run(layer, _old_run(layer, input, *rest).expand_as(input), *rest)
"""


def test_a_cached_graph_is_reused_until_an_upgrade(tmp_path):
    package = shutil.copytree(PACKAGE, tmp_path / "vggkernels")
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}

    def run():
        return json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment))

    assert [run(), run()] == [[18, 0, True], [18, 1, True]]
    with (package / "ops" / "composite.py").open("a") as source:
        source.write(UPGRADE)
    assert run() == [18 * 18, 0, True]
