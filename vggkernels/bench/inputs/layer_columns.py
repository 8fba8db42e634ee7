"""What the titles in a table of layers mean, and which unknown ones are too suspect to ignore."""

from __future__ import annotations

import re
from collections.abc import Sequence
from difflib import get_close_matches

from vggkernels.bench.inputs.layer_text import FIELDS

SIDES = ("height", "width")  # may stand for the size

# Titles are compared in lower case, without spaces or punctuation.
_SYNONYMS = {
    "name": "layername",
    "inputs": "inchannels infeatures inputchannels inputfeatures channelsin inch cin",
    "outputs": "outchannels outfeatures outputchannels outputfeatures channelsout outch cout",
    "size": "inputsize imagesize insize spatialsize inputresolution imageresolution",
    "height": "inputheight imageheight",
    "width": "inputwidth imagewidth",
    "filter": "kernelsize filtersize ksize",
    "padding": "pad paddingsize",
    "stride": "stridesize",
    "dilation": "dilationrate",
    "batch": "batchsize",
}
_TITLES = {field: field for field in (*FIELDS, *SIDES, "batch")} | {
    title: field for field, titles in _SYNONYMS.items() for title in titles.split()
}
# These have other meanings too, so they count only where the field has no other column.
_LOOSE_TITLES = {"layer": "name", "kernel": "filter", "h": "height", "w": "width"}
_LOOSE_TITLES |= {"input": "inputs", "in": "inputs", "output": "outputs", "out": "outputs"}
# These hint at a field, but not surely enough to be read as it: K is a filter's side to some, and the outputs to cuDNN.
_HINTS = {
    "filter": r"filter|kernel|window|^(k[shw]?|[fr])$",
    "stride": r"stride|^(s[hw]?|step)$",
    "padding": r"pad|^p[hw]?$",
    "dilation": r"dilat|atrous|^(d[hw]?|dil|rate)$",
    "groups": r"group|^(g|grp)$",
    "batch": r"batch|^(bs?|n)$",
    "size": r"size|shape|resolution|image|img|pixel|spatial|height|width|^(res|hx?w|side|input|(in|input|i)[hw])$",
}
# difflib's likeness from which a title is a misspelling: of any column, or of one that the table lacks.
_MISSPELT, _MISSPELT_IF_LACKING = 0.85, 0.75
# These add nothing to a title, as in "Number of inputs" or "Input size (px)". But "Size (MB)" is something else.
_FILLER = re.compile(r"^(number|num|no\.?)[ _](of[ _])?|[(\[](px|pixels|h ?[x×,] ?w|[cknhwsp]|c_?(in|out))[)\]]")
_VALUE = re.compile(r"[(\[]?\d.*|same|valid", re.IGNORECASE)


def _key(title: str) -> str:
    return re.sub(r"[\W_]", "", _FILLER.sub("", title.lower()))


def fields_of(titles: Sequence[str]) -> list[str | None]:
    """The field that each column gives, or None."""
    keys = list(map(_key, titles))
    sure = set(map(_TITLES.get, keys))
    if "size" in sure:
        sure.update(SIDES)
    meanings = _TITLES | {title: field for title, field in _LOOSE_TITLES.items() if field not in sure}
    return list(map(meanings.get, keys))


def near_miss(title: str, cells: Sequence[str], fields: Sequence[str | None]) -> str | None:
    """The field that an unknown column seems meant to give. Ignoring such a column would measure another layer."""
    key = _key(title)
    if key not in _LOOSE_TITLES and (alike := get_close_matches(key, _TITLES, cutoff=_MISSPELT)):
        return _TITLES[alike[0]]
    if not any(map(_VALUE.fullmatch, cells)):
        return None
    given = {"size" if field in SIDES else field for field in fields}
    for field, hint in _HINTS.items():
        if field not in given and (re.search(hint, key) or get_close_matches(key, [field], 1, _MISSPELT_IF_LACKING)):
            return field
    return next((name for name in SIDES if name not in fields and sorted(name) == sorted(key)), None)
