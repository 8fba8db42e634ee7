"""Write the header of wgmma wrappers. Inline PTX has to spell out every accumulator register."""

import sys
from pathlib import Path

OPERANDS = {  # tag: (depth and types, trailing transpose flags)
    "Float16": ("k16.f32.f16.f16", ", 0, 0"),
    "Bfloat16": ("k16.f32.bf16.bf16", ", 0, 0"),
    "Tf32": ("k8.f32.tf32.tf32", ""),
    "Int8": ("k32.s32.s8.s8", ""),
    "Float8": ("k32.f32.e4m3.e4m3", ""),
    # "Across": the rows in shared memory run along M or N, not along K.
    "Float16WeightsAcross": ("k16.f32.f16.f16", ", 1, 0"),
    "Bfloat16WeightsAcross": ("k16.f32.bf16.bf16", ", 1, 0"),
    "Float16SecondAcross": ("k16.f32.f16.f16", ", 0, 1"),
    "Bfloat16SecondAcross": ("k16.f32.bf16.bf16", ", 0, 1"),
    "Float16BothAcross": ("k16.f32.f16.f16", ", 1, 1"),
    "Bfloat16BothAcross": ("k16.f32.bf16.bf16", ", 1, 1"),
}

WRAPPER = """
__device__ __forceinline__ void wgmma(As{tag}, float (&d)[{count}], uint64_t a, uint64_t b, int accumulate) {{
  asm volatile("{{.reg .pred p; setp.ne.b32 p, %{flag}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{columns}{kind} {{{slots}}}, {a}, %{b}, p, 1, 1{flags};}}"
               : {registers} : "l"(a), "l"(b), "r"(accumulate));
}}
"""

# Integers have integer sums and no signs to flip.
OF_INTEGERS = """
__device__ __forceinline__ void wgmma(AsInt8, int (&d)[{count}], uint64_t a, uint64_t b, int accumulate) {{
  asm volatile("{{.reg .pred p; setp.ne.b32 p, %{flag}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{columns}{kind} {{{slots}}}, {a}, %{b}, p;}}"
               : {registers} : "l"(a), "l"(b), "r"(accumulate));
}}
"""

# The first operand lies in registers, so only the second has a transpose flag.
FROM_REGISTERS = """
__device__ __forceinline__ void wgmma(As{tag}, float (&d)[{count}], uint4 a, uint64_t b, int accumulate) {{
  asm volatile("{{.reg .pred p; setp.ne.b32 p, %{flag}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{columns}{kind} {{{slots}}}, {{{a}}}, %{b}, p, 1, 1{flags};}}"
               : {registers} : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(accumulate));
}}
"""


def wrapper(tag: str, columns: int, a_in_registers: bool = False) -> str:
    count, a_count = columns // 2, 4 if a_in_registers else 1
    (kind, flags), integers = OPERANDS[tag], tag == "Int8"
    return (FROM_REGISTERS if a_in_registers else OF_INTEGERS if integers else WRAPPER).format(
        tag=tag,
        count=count,
        a=",".join(f"%{count + i}" for i in range(a_count)),
        b=count + a_count,
        flag=count + a_count + 1,
        columns=columns,
        kind=kind,
        flags=flags[-3:] if a_in_registers else flags,
        slots=",".join(f"%{i}" for i in range(count)),
        registers=",".join(f'"+{"r" if integers else "f"}"(d[{i}])' for i in range(count)),
    )


def header() -> str:
    tags = "".join(f"struct As{tag} {{}};\n" for tag in OPERANDS)
    wrappers = "".join(wrapper(tag, columns) for tag in OPERANDS for columns in range(8, 257, 8))
    wrappers += "".join(wrapper(tag, columns, True) for tag in ("Tf32", "Bfloat16") for columns in range(32, 257, 32))
    return f"#pragma once\n#include <cstdint>\nnamespace vk::sm90 {{\n{tags}{wrappers}}}\n"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(header())
