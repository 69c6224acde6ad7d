"""Converts the files of a bundle of format 1 or 2, once, as they are read."""

import json
import re
from typing import Any

import numpy as np

from demur.promises.evidence import FOREIGN, Origin, history
from demur.promises.rates import DEFAULT_OOD_RATE
from demur.tensors import from_npz, to_npz

Arrays = dict[str, Any]

_CAVEATS = {
    "perhaps_seen": r"The data has no val or test part",
    "mixed": r"The promises rest on (?P<others>[\d,]+) earlier images and (?P<images>[\d,]+) new",
    "untested": r"The promises say nothing of (?P<classes>\[.*\])",
    "looked_foreign": r"(?P<percent>\d+)% of the calibration images looked foreign",
    "note": r"(?P<text>.*)",
}
_WEIGHTS = {
    r"^evidence\.": "folds.0.",
    r"^evidence_": "folds.",
    r"\bsenses\b": "scorers",
    r"\bnovelty\b": "ood_components",
    r"\bdamage\b": "corruption",
    r"^judgement\b": "calibrator",
    r"\bsurprise\b": "normaliser",
}


def manifest(document: dict[str, Any]) -> dict[str, Any]:
    """Caveats were sentences, and format 1 told of cross-fitting in one of them alone."""
    sentences = [str(each) for each in np.ravel(document.get("caveats") or [])]
    others = [each for each in sentences if "(cross-fitting)" not in each]
    method = "split" if others == sentences else "cross-fit"
    # Nothing says which of a renewed bundle's stored images were like its traffic.
    record = document.get("provenance")
    is_renewed = isinstance(record, dict) and bool(record.keys() & {"updated", "calibrated"})
    return (
        {"method": method, "since": float(is_renewed)}
        | document
        | {"caveats": [*map(_caveat, others)]}
    )


def _caveat(sentence: str) -> dict[str, Any]:
    matches = ((kind, re.match(pattern, sentence)) for kind, pattern in _CAVEATS.items())
    kind, found = next((kind, match.groupdict()) for kind, match in matches if match)
    counts = {name: found[name].replace(",", "") for name in found.keys() & {"images", "others"}}
    classes = [name for _, name in re.findall(r"""(['"])(.*?)\1[,\]]""", found.get("classes", ""))]
    share = int(found.get("percent", 0)) / 100
    return found | counts | {"kind": kind, "classes": classes, "share": share}


def calibration(arrays: Arrays) -> tuple[Arrays, dict[str, float]]:
    """Also gives the limits to hold: those that the rules of format 1 promised by default."""
    if "foreign.label" in arrays:  # They were kept apart, and counted for `max_defer` alone.
        arrays["foreign.label"] = np.full_like(arrays["foreign.label"], FOREIGN)
        for name in [name for name in arrays if name.startswith("rows.")]:
            arrays[name] = np.concatenate(
                [arrays[name], arrays[name.replace("rows", "foreign", 1)]]
            )
    for part in ("rows", "earlier"):
        if f"{part}.label" in arrays:
            arrays |= {f"{part}.{k}": v for k, v in vars(history(arrays[f"{part}.label"])).items()}
    arrays["grid.expected"] = np.array(arrays["grid.wrong"].dtype.kind == "f")
    if arrays.get("grid.version", 1) > 1:
        return arrays, {}
    return arrays, {"ood_rate": DEFAULT_OOD_RATE, "max_error": float(arrays["grid.default_error"])}


def weights(file: bytes) -> bytes:
    """A safetensors file is the length of a JSON header, that header, and the tensors."""
    end = 8 + int.from_bytes(file[:8], "little")
    header = json.loads(file[8:end])
    for old, new in _WEIGHTS.items():
        header = {re.sub(old, new, name): tensor for name, tensor in header.items()}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + file[end:]


def features(file: bytes, perhaps_seen: bool) -> bytes:
    """Their images had no origin, and no time."""
    arrays = from_npz(file)
    trains = np.arange(len(arrays["labels"])) < arrays.pop("train")
    origin = Origin.PERHAPS_SEEN if perhaps_seen else Origin.HELD_OUT
    arrays |= {"origins": np.where(trains, Origin.TRAIN, origin), "times": np.zeros(len(trains))}
    return to_npz(arrays, compressed=False)
