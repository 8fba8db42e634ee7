"""Keeps the documents in step with the measurements.

A document marks a place with `<!-- name -->` and `<!-- end -->`. What stands between them is made here.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from matplotlib.figure import Figure

from vggkernels.bench.errors import StudyError
from vggkernels.study import plots
from vggkernels.study.report import claims, fp8, lessons, pictures, real_work, tables
from vggkernels.study.report.evidence import Evidence, NotMeasured

DOCUMENTS = ("README.md", "reports/README.md", "reports/layers.md", "docs/functions.md", "docs/accelerate.md")
PLACE = re.compile(r"(<!-- ([\w.-]+) -->\n).*?(<!-- end -->)", re.DOTALL)

TABLES: dict[str, Callable[[Evidence], str]] = {
    make.__name__: make
    for make in (
        *(tables.headline, tables.comparison, tables.errors, tables.published, tables.reproduced, tables.counters),
        *(tables.ladder, tables.sweep, tables.titan_v, tables.time_error, tables.dram_error, claims.verdicts),
        *(lessons.lessons, tables.winograd, tables.strongest_peer, tables.choices, fp8.fp8_layers, fp8.fp8_decodes),
        *(real_work.layer_summary, real_work.every_layer, real_work.network_headline, real_work.networks),
    )
}
PICTURES: dict[str, tuple[str, Callable[[Evidence], Figure]]] = {
    "roofline-titan-v.png": (
        "The study's kernels, far below the Titan V's roofline",
        lambda _: plots.titan_v_roofline(),
    ),
    "roofline-h100.png": ("The H100's roofline", lambda evidence: plots.measured_roofline(evidence.comparison())),
    "speedup-h100.png": ("Speed-up over cuDNN and cuBLAS", lambda evidence: plots.speedup_chart(evidence.comparison())),
    "hierarchy-h100.png": ("The H100's hierarchical roofline", pictures.hierarchical_roofline),
    "ladder-h100.png": ("The optimisation ladder", pictures.ladder),
    "model-time-h100.png": ("Predicted against measured time", pictures.predicted_times),
    "model-dram-h100.png": ("Predicted against measured DRAM reads", pictures.predicted_reads),
    "layers-h100.png": ("Speed-up over cuDNN on each layer", real_work.distribution),
    "networks-h100.png": ("Speed-up over eager PyTorch on whole networks", real_work.network_chart),
    "learning-h100.png": ("Loss curves with and without vk.accelerate", real_work.loss_curves),
}


def drawn(evidence: Evidence) -> Iterator[tuple[Path, Figure]]:
    """Every picture that there are measurements for."""
    for name, (_, draw) in PICTURES.items():
        with suppress(NotMeasured):
            yield evidence.folder / name, draw(evidence)


def refreshed(document: Path, evidence: Evidence) -> str:
    """The document's text as it should be. A picture is shown if its file exists."""

    def content(name: str) -> str:
        if name in PICTURES:
            path = evidence.folder / name
            return f"![{PICTURES[name][0]}]({os.path.relpath(path, document.parent)})\n" * path.exists()
        if name not in TABLES:
            raise StudyError(f"{document} marks a place for {name!r}, which is no table or picture")
        try:
            return TABLES[name](evidence) + "\n"
        except NotMeasured as missing:
            return f"{missing}\n"

    return PLACE.sub(lambda place: f"{place[1]}\n{content(place[2])}\n{place[3]}", document.read_text("utf-8"))
