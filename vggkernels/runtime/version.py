"""What tells this copy of the package from any other, for caches that must not outlive an upgrade."""

import hashlib
from pathlib import Path

_sources = sorted(Path(__file__).parents[1].rglob("*.py"))

# The version would not do, since every commit between two releases has the same one. The files are read on import,
# before an upgrade can change them.
DIGEST = hashlib.blake2b(b"".join(map(Path.read_bytes, _sources)), digest_size=8).hexdigest()
