"""The terms of a bundle's promises: the rates, the limits that it holds, and its caveats."""

from typing import Literal

from pydantic import BaseModel, Field

from demur.promises.evidence import DEFECT_LABEL, GOOD, Rows, is_familiar
from demur.promises.rates import DELTA, Rates

Method = Literal["split", "cross-fit"]
HeldLimit = Literal["ood_rate", "max_error"]
CaveatKind = Literal[
    "perhaps_seen", "stale", "refused", "mixed", "untested", "looked_foreign", "note"
]

_SENTENCES: dict[CaveatKind, str] = {
    "perhaps_seen": "The backbone may have been trained on the images, so they certify nothing. If "
    "they are new to it, give --unseen. Or give others that are, in a val or test part.",
    "stale": "The traffic is no longer like the earlier images, and the {images:,} that may "
    "certify for it are too few, or lack a class. Label more of today's audit.",
    "refused": "The images could not hold this bundle's limits, so it promises nothing.",
    "mixed": "The promises rest on {others:,} earlier images and {images:,} new ones, and hold for "
    "traffic in that mix.",
    "untested": "The promises say nothing of {classes}: no calibration image showed them.",
    "looked_foreign": "{share:.0%} of the calibration images looked foreign to the bundle before "
    "this one, and this one takes such images for familiar.",
    "note": "{text}",
}
_OBSTACLES: dict[CaveatKind, str] = {
    "perhaps_seen": "the backbone may have been trained on the calibration images (see --unseen)",
    "stale": "the calibration images are no sample of today's traffic",
    "refused": "the calibration images could not hold the limits in force",
}


class Caveat(BaseModel, frozen=True):
    """What weakens the promises. Each kind uses the fields that its sentence names."""

    kind: CaveatKind = Field(
        description="What is wrong. Nothing is certified if the calibration images may have "
        "trained the backbone (`perhaps_seen`), are unlike today's traffic (`stale`) or could not "
        "hold the limits (`refused`)."
    )
    images: int = Field(
        0,
        description="With `stale`, how many images may certify for today's traffic; with `mixed`, "
        "how many calibration images are new. Otherwise it is 0.",
    )
    others: int = Field(
        0,
        description="With `mixed`, how many earlier images the promises also rest on. Otherwise "
        "it is 0.",
    )
    share: float = Field(
        0,
        description="With `looked_foreign`, the share of the calibration images that the bundle "
        "before this one flagged, from 0 to 1. Otherwise it is 0.",
    )
    classes: list[str] = Field(
        [],
        description="With `untested`, the classes that no calibration image showed. Otherwise it "
        "is empty.",
    )
    text: str = Field(
        "",
        description="With `note`, a sentence kept from a bundle of an older format. Otherwise it "
        "is empty.",
    )

    def __str__(self) -> str:
        return _SENTENCES[self.kind].format(**vars(self) | {"classes": self.classes[:5]})


class Terms(BaseModel, frozen=True):
    classes: list[str] = Field(
        min_length=1, description="The names of the classes, in the order of an answer's `index`."
    )
    inspects: bool = Field(False, description="The first class is good, and any other a defect.")
    rates: Rates = Field(
        Rates(),
        description="The rates that were asked for when the bundle was made. The thresholds are "
        "derived from them when it is loaded.",
    )
    held: dict[HeldLimit, float] = Field(
        {}, description="The limits of the bundle that this one renews. They replace the defaults."
    )
    method: Method = Field("split", description="How the calibration images were held out.")
    since: float = Field(
        0, description="When the traffic last changed, in Unix seconds. No earlier row certifies."
    )
    caveats: list[Caveat] = Field(
        [], description="What weakens or voids the promises of this bundle."
    )

    @property
    def obstacle(self) -> str | None:
        """Why nothing at all is certified."""
        return next((_OBSTACLES[c.kind] for c in self.caveats if c.kind in _OBSTACLES), None)

    @property
    def good(self) -> str | None:
        return self.classes[GOOD] if self.inspects else None

    @property
    def labels(self) -> list[str]:
        """What a reviewer may call an image."""
        return [*dict.fromkeys([*self.classes, *[DEFECT_LABEL] * self.inspects])]

    def familiar(self, rows: Rows) -> Rows:
        return rows[is_familiar(rows.label, self.inspects)]

    def check(self, rates: Rates) -> None:
        rates.check_classes(self.classes)
        if self.good:
            rates.check_for_inspection(self.good)

    def index(self, label: str | None) -> int | None:
        return None if label is None else self.classes.index(label)


def scope(method: Method, inspects: bool = False) -> str:
    coverage = "" if inspects else ", and coverage on average,"
    return (
        f"Each limit holds with {1 - DELTA:.0%} confidence{coverage} for traffic "
        "like the calibration images and for no other."
    ) + " With cross-fitting, that is checked by simulation and not proved." * (method != "split")
