"""The figures that the original study published: a Titan V, batch 1, fp32. They are quoted, never measured here."""

from __future__ import annotations

from dataclasses import dataclass

from vggkernels.bench.layers import LAYERS, channels_last

# FLOP per byte that the study's own model gave for tiles sized to fit a cache. It names no formula and no tiles.
MODELLED_INTENSITY = {("Conv1", "L1"): 14.05, ("Conv2", "L2"): 34.37}


@dataclass(frozen=True)
class Published:
    """A quoted time and DRAM read throughput, and the roofline point derived from them."""

    layer: str
    contender: str
    milliseconds: float
    dram_read_gbs: float | None

    @property
    def gflops(self) -> float:
        return channels_last(LAYERS[self.layer], 1).flop / self.milliseconds / 1e6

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


def published_by(contender: str) -> list[Published]:
    return [row for row in PUBLISHED if row.contender == contender]
