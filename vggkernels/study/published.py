"""The figures that the original study published: a Titan V, batch 1, fp32. They are quoted, never measured here."""

from __future__ import annotations

from dataclasses import dataclass

from vggkernels.study.layers import LAYERS, cases

TITAN_V_GFLOPS = 14_900.0
TITAN_V_DRAM_GBS = 651.3
TITAN_V_L2_GBS = 2_155.0


@dataclass(frozen=True)
class Published:
    """A quoted time and DRAM read throughput, and the roofline point derived from them."""

    layer: str
    contender: str
    milliseconds: float
    dram_read_gbs: float | None

    @property
    def gflops(self) -> float:
        (case,) = cases(LAYERS[self.layer], 1, ["fp32"], ["NHWC"])
        return case.flop / self.milliseconds / 1e6

    @property
    def intensity(self) -> float | None:
        """FLOP per byte read from DRAM."""
        return None if self.dram_read_gbs is None else self.gflops / self.dram_read_gbs


PUBLISHED = (
    Published("Conv1", "study", 121.34, 52.34),
    Published("Conv2", "study", 43.677, 0.097),
    Published("Classifier1", "study", 134.51, 3.43),
    Published("Classifier2", "study", 17.268, 0.77),
    Published("Conv1", "vendor", 0.342, 406.34),
    Published("Conv2", "vendor", 0.186, None),
    Published("Classifier1", "vendor", 0.746, 542.32),
    Published("Classifier2", "vendor", 0.040, 416.23),
)
