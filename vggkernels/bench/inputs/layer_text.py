"""A user's layer, from the text of flags or of a row's cells, and back to cells."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal

from vggkernels.bench.layers import ONE, Layer, Sides, spelled
from vggkernels.planner.limits import MAX_COUNT

FIELDS = {
    "name": "what the tables call it",
    "inputs": "input channels or features",
    "outputs": "output channels or features",
    "size": "the input image, a pair; leave it out for a linear layer",
    "filter": "a pair (default: 3)",
    "stride": "a pair (default: 1)",
    "padding": "a pair, same or valid (default: half the filter's span)",
    "dilation": "a pair (default: 1)",
    "groups": "default: 1",
}
PAIRS = ("size", "filter", "stride", "padding", "dilation")
# A side that is written in groups of digits, such as 1,280, is believed up to here. So 540,960 is a pair.
LARGEST_GROUPED_SIDE = 32_768
ROUND_PARTS, ROUND_TOTAL = (8, 50), 4096  # what divides the usual numbers of channels, and the large ones


class BadField(ValueError):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


def count(field: str, text: str, least: int = 1) -> int:
    """A whole number as a spreadsheet may show it: 25088, 25,088, 25.088, 25 088, 64.0 or 64,00."""
    digits = " ".join(text.split())
    if re.fullmatch(r"\d{1,3}[.,]000", digits):
        raise BadField(field, f"{text!r} could be {digits[:-4]} or {digits[:-4]}000: write it without a separator")
    if match := re.fullmatch(r"([1-9]\d{0,2}(?:([ ,.'\u2019])\d{3})(?:\2\d{3})*)([.,]0+)?", digits):
        digits = match[1].replace(match[2], "")
    if not re.fullmatch(r"[+-]?\d+([.,]\d+)?(e\+?\d{1,2})?", digits, re.IGNORECASE):
        raise BadField(field, f"{text!r} is not a whole number")
    number = Decimal(digits.replace(",", "."))
    if number != number.to_integral_value():
        raise BadField(field, f"{text!r} is not a whole number")
    if not least <= number <= MAX_COUNT:
        raise BadField(field, f"{text!r} is not between {least} and {MAX_COUNT}")
    return int(number)


def refuse_list(field: str, text: str) -> None:
    """For places where people try lists: 64,128 may be two numbers, though 4,096 is not."""
    if re.fullmatch(r"\d{1,3}([, ][1-9]\d\d)+", text.strip()):
        raise BadField(field, f"{text!r} looks like a list: give one number, without separators")


def refuse_channel_list(field: str, text: str) -> None:
    """A spreadsheet does write 1,280 or 16,384. But the parts of 64,128 are rounder than the whole."""
    if re.fullmatch(r"\d{1,3}([, ]\d{3})+", text):
        parts = re.split("[, ]", text)
        if int("".join(parts)) % ROUND_TOTAL and any(
            all(int(part) % step == 0 for part in parts) for step in ROUND_PARTS
        ):
            refuse_list(field, text)


def side(field: str, text: str, least: int = 1) -> int:
    """A height or a width, in pixels."""
    number = count(field, text, least)
    if number > LARGEST_GROUPED_SIDE and re.fullmatch(r"\d{1,3}(\D\d{3})+", text.strip()):
        raise BadField(field, f"{text!r} is not one side: write a pair as in 540x960, or a number without separators")
    return number


def _pair(field: str, text: str, least: int = 1) -> Sides:
    sides = _sides(field, " ".join(text.split()))
    if len(sides) > 2:
        raise BadField(field, f"{text!r} is neither one number nor two, as in 1x7")
    return side(field, sides[0], least), side(field, sides[-1], least)


def _sides(field: str, text: str) -> list[str]:
    """Split 1x7, 1,7 or 1 7, also in the brackets that PyTorch and NumPy print."""
    if bracketed := re.fullmatch(r"[(\[] ?(.*?),? ?[)\]]", text):
        text = bracketed[1]
    if re.search("[xX×*]", text):
        return re.split("[xX×*]", text)
    if not bracketed:
        if re.fullmatch(r"\d+,0\d+|\d+ 0\d\d|\d,\d+[eE]\+?\d+", text):  # no side starts with 0, as in 1,024 or 3,00
            return [text]
        if (parts := re.fullmatch(r"([1-9]\d?)[, ](\d{3})", text)) and count(field, text) <= LARGEST_GROUPED_SIDE:
            raise BadField(
                field, f"{text!r} could be {parts[1]}x{parts[2]} or {parts[1]}{parts[2]}: write one of those"
            )
    return re.split(" ?, ?| ", text)


def _padding(text: str | None, span: Sides, stride: Sides) -> Sides:
    word = text and text.strip().lower()
    if word == "same" and (stride != ONE or not all(length % 2 for length in span)):
        raise BadField("padding", "'same' needs stride 1 and an odd filter: give the padding in pixels")
    if word is None or word == "same":
        return tuple((length - 1) // 2 for length in span)
    return _pair("padding", "0" if word == "valid" else word, least=0)


def layer_from(values: Mapping[str, str], default_name: str) -> Layer:
    for field in ("inputs", "outputs"):
        if field not in values:
            raise BadField(field, "a layer needs this number")
    name = " ".join(values.get("name", "").split()) or default_name
    if any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name):
        raise BadField("name", f"{name!r} holds a control character")
    inputs, outputs, groups = (count(field, values.get(field, "1")) for field in ("inputs", "outputs", "groups"))
    taps = _pair("filter", values.get("filter", "3" if "size" in values else "1"))
    stride, dilation = (_pair(field, values.get(field, "1")) for field in ("stride", "dilation"))
    span = tuple((length - 1) * gap + 1 for length, gap in zip(taps, dilation, strict=True))
    size = _pair("size", values["size"]) if "size" in values else None
    padding = _padding(values.get("padding"), span, stride)
    layer = Layer(name, inputs, outputs, size, taps, stride, padding, dilation, groups)
    if size is None and layer != Layer(name, inputs, outputs):
        raise BadField("size", "a convolution needs the size of its input image")
    if inputs % groups or outputs % groups:
        raise BadField("groups", f"{groups} does not divide both {inputs} inputs and {outputs} outputs")
    if size and (min(layer.output_pixels) < 1 or max(span) > MAX_COUNT):
        raise BadField("filter", f"it spans {spelled(span)} pixels, which is more than the padded image")
    return layer


def layer_cells(layer: Layer, batch: int) -> dict[str, object]:
    """The columns of a layers file."""
    pairs = {field: spelled(getattr(layer, field)) if layer.is_conv else None for field in PAIRS}
    return {field: getattr(layer, field) for field in FIELDS} | pairs | {"batch": batch}
