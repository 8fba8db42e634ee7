"""Check and time the F(2,3) prototype against vk.conv2d and cuDNN, with the project's cold-cache timer."""

import ctypes
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

import vggkernels as vk
from vggkernels.runtime.timing import GraphTimer, race, sets_for_cold_cache

LAYERS = ((256, 56), (512, 28), (512, 14))  # channels, side
BATCH, LEAST_GAIN, MOST_ERROR = 16, 1.1, 2


def prototype(library, blocks):
    """The call on (input, weight, bias, room for the transformed weights)."""
    entry = ctypes.CDLL(str(Path(__file__).parent / library)).winograd_f23
    entry.argtypes, entry.restype = [ctypes.c_void_p] * 6 + [ctypes.c_int] * 7, ctypes.c_char_p

    def call(x, w, b, packed, packs=True):
        (batch, inputs, side, _), outputs = x.shape, len(w)
        y = x.new_empty(batch, side, side, outputs).permute(0, 3, 1, 2)
        stream = torch.cuda.current_stream().cuda_stream if x.is_cuda else 0
        pointers = [tensor.data_ptr() for tensor in (x, w, b, y, packed)]
        if message := entry(*pointers, stream, x.dtype == torch.bfloat16, packs, batch, side, inputs, outputs, blocks):
            raise RuntimeError(message.decode())
        return y

    return call


def operands(batch, inputs, outputs, side, dtype, device, integers=False):
    def make(*shape, scale=1.0):
        values = torch.randint(-3, 4, shape, device=device) if integers else torch.randn(shape, device=device) * scale
        return values.to(dtype)

    x, w = make(batch, side, side, inputs), make(outputs, 3, 3, inputs, scale=(9 * inputs) ** -0.5)
    return x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), make(outputs), x.new_empty(12 * inputs * outputs)


def float64(x, w, b, _):
    with torch.backends.cudnn.flags(enabled=False):
        return F.conv2d(x.double(), w.double(), b.double(), padding=1).relu()


def wrong_elements(call, *shape):
    """On small integers, where every step is exact."""
    given = operands(*shape, integers=True)
    got = call(*given)
    return int((got != float64(*given).round().to(got.dtype)).sum())


def measure(call, channels, side, dtype, l2_bytes):
    traffic = 2 * (2 * BATCH * side * side * channels + 9 * channels * channels)
    sets = [operands(BATCH, channels, channels, side, dtype, "cuda") for _ in range(sets_for_cold_cache(traffic, l2_bytes))]
    calls = {
        "whole": call,
        "ready": lambda *given: call(*given, packs=False),
        "ours": lambda x, w, b, _: vk.conv2d(x, w, b, padding=1, activation="relu"),
        "cudnn": lambda x, w, b, _: F.conv2d(x, w, padding=1),
    }
    for given in sets:
        call(*given)
    # Without a bias, which would enlarge the outputs and so hide some of the transforms' error.
    x, w, b, packed = sets[0]
    unbiased = x, w, torch.zeros_like(b), packed
    want = float64(*unbiased)
    errors = {name: float((each(*unbiased).relu() - want).norm() / want.norm()) for name, each in calls.items()}
    times = race({name: GraphTimer(each, sets) for name, each in calls.items()})
    return {name: time.median_us for name, time in times.items()}, errors


def main():
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    card, dtypes = torch.cuda.get_device_properties(0), {"fp16": torch.float16, "bf16": torch.bfloat16}
    for library, blocks in (("f23_bounded.so", 7), ("f23.so", card.multi_processor_count)):
        for name, dtype in dtypes.items():
            for channels, side in LAYERS:
                if wrong := wrong_elements(prototype(library, blocks), BATCH, channels, channels, side, dtype, "cuda"):
                    sys.exit(f"{library}, {name}, {channels} at {side}: {wrong} elements are wrong on integers")
    print(f"{card.name}, batch {BATCH}, NHWC. Exact on integers. Times in us; 'ready' has its weights transformed before.")
    print("cuDNN's call is the bare one. The gains are over vk.conv2d.\n")
    print("| Layer | Precision | F(2,3) | ready | vk.conv2d | cuDNN | Gain | Gain, ready | Error | Ours | cuDNN's | Ratio | Passes |")
    print("| --- | --- |" + " --: |" * 11)
    for channels, side in LAYERS:
        for name, dtype in dtypes.items():
            t, e = measure(prototype("f23.so", card.multi_processor_count), channels, side, dtype, card.L2_cache_size)
            gain, ratio = t["ours"] / t["whole"], e["whole"] / e["cudnn"]
            cells = [f"{channels} → {channels} at {side}", name, *(f"{time:.1f}" for time in t.values())]
            cells += [f"{gain:.2f}×", f"{t['ours'] / t['ready']:.2f}×", *(f"{e[who]:.1e}" for who in ("whole", "ours", "cudnn"))]
            cells += [f"{ratio:.2f}×", "yes" if gain >= LEAST_GAIN and ratio <= MOST_ERROR else "no"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
