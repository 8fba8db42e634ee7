"""Write the header of wgmma wrappers. Inline PTX has to spell out every accumulator register."""

import sys
from pathlib import Path

OPERANDS = {  # tag: (depth and types, trailing transpose flags)
    "Float16": ("k16.f32.f16.f16", ", 0, 0"),
    "Bfloat16": ("k16.f32.bf16.bf16", ", 0, 0"),
    "Tf32": ("k8.f32.tf32.tf32", ""),
    # "Across": the rows in shared memory run along M or N, not along K.
    "Float16WeightsAcross": ("k16.f32.f16.f16", ", 1, 0"),
    "Bfloat16WeightsAcross": ("k16.f32.bf16.bf16", ", 1, 0"),
    "Float16BothAcross": ("k16.f32.f16.f16", ", 1, 1"),
    "Bfloat16BothAcross": ("k16.f32.bf16.bf16", ", 1, 1"),
}

WRAPPER = """
__device__ __forceinline__ void wgmma(As{tag}, float (&d)[{count}], uint64_t a, uint64_t b, int accumulate) {{
  asm volatile("{{.reg .pred p; setp.ne.b32 p, %{flag}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{columns}{kind} {{{slots}}}, %{count}, %{b}, p, 1, 1{flags};}}"
               : {registers} : "l"(a), "l"(b), "r"(accumulate));
}}
"""


def wrapper(tag: str, columns: int) -> str:
    count = columns // 2
    kind, flags = OPERANDS[tag]
    slots = ",".join(f"%{i}" for i in range(count))
    registers = ",".join(f'"+f"(d[{i}])' for i in range(count))
    return WRAPPER.format(
        tag=tag,
        count=count,
        b=count + 1,
        flag=count + 2,
        columns=columns,
        kind=kind,
        flags=flags,
        slots=slots,
        registers=registers,
    )


def header() -> str:
    tags = "".join(f"struct As{tag} {{}};\n" for tag in OPERANDS)
    wrappers = "".join(wrapper(tag, columns) for tag in OPERANDS for columns in range(8, 257, 8))
    return f"#pragma once\n#include <cstdint>\nnamespace vk::sm90 {{\n{tags}{wrappers}}}\n"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(header())
