"""Hardware counters from Nsight Compute, and the CSV file that stores them."""

from __future__ import annotations

import csv
import io
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vggkernels.bench.errors import StudyError
from vggkernels.bench.files import read_bytes
from vggkernels.bench.measuring.hardware import commit
from vggkernels.bench.records import Measurement

TIME, DRAM_READ, DRAM_WRITE = "gpu__time_duration.sum", "dram__bytes_read.sum", "dram__bytes_write.sum"
L2_BYTES, L1_BYTES = "lts__t_bytes.sum", "l1tex__t_bytes.sum"
OCCUPANCY = "sm__warps_active.avg.pct_of_peak_sustained_active"
TENSOR = "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed"
ALL_CYCLES, MOST_CYCLES = "sm__cycles_active.sum", "sm__cycles_active.max"
METRICS = (
    TIME,
    DRAM_READ,
    f"{DRAM_READ}.per_second",
    DRAM_WRITE,
    L2_BYTES,
    L1_BYTES,
    OCCUPANCY,
    TENSOR,
    ALL_CYCLES,
    MOST_CYCLES,
)
INSTRUCTIONS, L1_PASSES = "smsp__inst_executed.sum", "l1tex__data_pipe_lsu_wavefronts.sum"
OPTIONAL_METRICS = (INSTRUCTIONS, L1_PASSES)  # only the ladder has these, and not in older files
KERNEL = "Kernel Name"
KEPT = (KERNEL, "Block Size", "Grid Size", "device__attribute_display_name", *METRICS, *OPTIONAL_METRICS)
TRIAL, COMMIT = "Trial", "Commit"
PACKING_SUITES = ("validation",)  # only these need whole graphs, a mode that may lengthen every duration
LABEL = re.compile(r"trial\[(.*?)\]")  # in the NVTX range around a call


def label(layer: str, batch: int, precision: str, layout: str | None, step: str | None) -> str:
    return " / ".join(filter(None, (layer, f"batch {batch}", precision, layout, step)))


def find_ncu() -> str:
    if path := shutil.which("ncu"):
        return path
    raise StudyError("ncu is not on PATH: install Nsight Compute, or add the CUDA toolkit's bin folder to PATH")


def collect(ncu: str, suite: str) -> bytes:
    """A row for each kernel or graph that the suite's trials launch. ncu empties the caches before each pass."""
    metrics = METRICS + OPTIONAL_METRICS * (suite == "ladder")
    options = [
        "--csv",
        "--page=raw",
        "--print-units=base",
        "--clock-control=none",
        "--profile-from-start=off",
        "--nvtx",
        f"--metrics={','.join(metrics)}",
    ]
    options += ["--graph-profiling=graph"] * (suite in PACKING_SUITES)
    program = [sys.executable, "-m", "vggkernels.study.profiled", suite]
    done = subprocess.run([ncu, *options, *program], stdout=subprocess.PIPE, text=True, check=False)
    lines = done.stdout.splitlines()
    if "ERR_NVGPUCTRPERM" in done.stdout:
        raise StudyError(
            "this user may not read the GPU's counters: run as root (in a container, with --cap-add=SYS_ADMIN), or "
            "load the driver with NVreg_RestrictProfilingToAdminUsers=0"
        )
    rows = list(csv.DictReader(line for line in lines if line.startswith('"')))
    if done.returncode or len(rows) < 2:
        complaints = [line for line in lines if line.startswith(("==ERROR==", "==WARNING=="))]
        raise StudyError(f"ncu failed with status {done.returncode}: {' '.join(complaints) or 'it profiled nothing'}")

    # Process and host names stay out of the file. Its second row holds the units.
    table = io.StringIO()
    writer = csv.DictWriter(table, (TRIAL, *KEPT, COMMIT), extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    stamp = commit()
    for row in rows:
        found = LABEL.search(" ".join(map(str, row.values())))
        writer.writerow(row | {TRIAL: found[1] if found else "", COMMIT: stamp if found else ""})
    return table.getvalue().encode()


@dataclass(frozen=True)
class Counters:
    """Of one call, which may be several kernels. Shares are weighted by time."""

    nanoseconds: float
    dram_read: float
    dram_bytes: float
    l2_bytes: float
    l1_bytes: float
    occupancy: float
    multiprocessors: float  # how many would have done the work, had each been as busy as the busiest
    tensor_use: float
    cycles: float  # summed over the multiprocessors, while each had work
    instructions: float | None  # of whole warps
    l1_passes: float | None  # for the threads' loads and stores, in shared memory too
    kernels: tuple[str, ...]

    @classmethod
    def of(cls, launches: Sequence[tuple[str, dict[str, float]]]) -> Counters:
        names, kernels = zip(*launches, strict=True)
        total = {name: sum(kernel.get(name, 0) for kernel in kernels) for name in kernels[0]}
        occupancy, tensor = (
            sum(kernel[name] * kernel[TIME] for kernel in kernels) / total[TIME] / 100 for name in (OCCUPANCY, TENSOR)
        )
        moved = total[DRAM_READ] + total[DRAM_WRITE], total[L2_BYTES], total[L1_BYTES]
        used = occupancy, total[ALL_CYCLES] / total[MOST_CYCLES], tensor
        work = total[ALL_CYCLES], total.get(INSTRUCTIONS), total.get(L1_PASSES)
        return cls(total[TIME], total[DRAM_READ], *moved, *used, *work, names)

    def tensor_share(self, timed: Measurement) -> float:
        """The tensor cores' busy time over the call's time without the profiler, which lets no launches overlap."""
        return self.tensor_use * self.nanoseconds / (timed.time.median_us * 1e3)


def read_counters(path: Path) -> dict[str, Counters]:
    """By label."""
    reader = csv.DictReader(io.StringIO(read_bytes(path).decode("utf-8-sig", "replace")), restval="")
    if missing := [name for name in (TRIAL, *METRICS) if name not in (reader.fieldnames or ())]:
        raise StudyError(f"{path} is not a file from perf/counters.py: it has no column {missing[0]}")
    kernels: dict[str, list[tuple[str, dict[str, float]]]] = {}
    for row in reader:
        if row[TRIAL]:
            present = (*METRICS, *filter(row.get, OPTIONAL_METRICS))
            try:
                kernel = {name: float(row[name].replace(",", "")) for name in present}
            except ValueError as error:
                raise StudyError(f"{path}, line {reader.line_num}: {error}") from error
            kernels.setdefault(row[TRIAL], []).append((row.get(KERNEL, ""), kernel))
    return {name: Counters.of(launched) for name, launched in kernels.items()}
