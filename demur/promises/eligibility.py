"""What an image may be used for: to train, to certify or to test."""

import math
from collections.abc import Sequence

import numpy as np

from demur.promises.evidence import FOREIGN, SKIPPED, History, Origin, Seen
from demur.promises.terms import Caveat
from demur.tensors import Floats, Mask

MIN_IMAGES = 20  # To renew thresholds on, or to compare bundles on.

_MISSED_CLASS = 5  # A folder that should have so many images of a class, and has none, is biased.


def is_fair(images: History) -> Mask:
    """Nobody picked it for being hard, and the backbone was not trained on it."""
    return np.isin(images.origin, (Origin.AUDIT, Origin.HELD_OUT))


def may_train(images: History) -> Mask:
    return images.label >= 0


def may_certify(images: History, since: float = 0) -> Mask:
    """`since` is when today's traffic began. Images from before that only teach."""
    return is_fair(images) & (images.seen < Seen.BY_MODEL) & (images.time >= since)


def may_test(images: History) -> Mask:
    """The images that set a threshold keep any promise, and so test none."""
    return is_fair(images) & (images.seen <= Seen.NEVER)


def may_show_change(images: History) -> Mask:
    """Even a training part can show that the images are not what they were."""
    return (images.origin < Origin.DEFERRED) & (images.seen <= Seen.NEVER)


def supersedes(new: Origin, stored: Origin, same_time: bool) -> bool:
    """Whether an image that an update is given again takes its `new` origin.

    To be listed again makes no image recent, and none that has trained ever certifies.
    """
    if new == Origin.HELD_OUT:
        return stored == Origin.PERHAPS_SEEN
    return stored != Origin.TRAIN and (
        new == Origin.AUDIT or (new == Origin.DEFERRED and same_time)
    )


def audit_alone(images: History, since: float) -> bool:
    """Today's traffic holds a class, or foreign images, that the images sorted by hand lack."""
    is_audit, is_deferred = images.origin == Origin.AUDIT, images.origin == Origin.DEFERRED
    shown = (is_audit | (is_deferred & (images.label != FOREIGN))) & (images.time >= since)
    return bool({*images.label[shown]} - {SKIPPED} - {*images.label[~is_audit & ~is_deferred]})


def why_void(rows: History, eligible: Mask, since: float = 0) -> Caveat | None:
    """Why the `eligible` rows cannot stand for the traffic, if they cannot.

    Unlike an audit, a folder from after a change may hold only the classes that someone chose.
    """
    labels, today = rows.label[may_train(rows)], rows.label[eligible & (rows.label > FOREIGN)]
    expected = np.bincount(labels) * len(today) / max(1, len(labels))
    has_classes = {*np.flatnonzero(expected >= _MISSED_CLASS)} <= {*today}
    is_sample = has_classes or (rows.origin[eligible] == Origin.AUDIT).all()
    if eligible.all() or (is_sample and len(today) >= MIN_IMAGES):
        return None
    if (rows.origin[rows.time >= since] <= Origin.PERHAPS_SEEN).any():
        return Caveat(kind="perhaps_seen")
    return Caveat(kind="stale", images=len(today))


def in_proportion(deferred: Mask, draw: Floats, captured: Sequence[int]) -> Mask:
    """Judged audit images, less a random part of the deferred or the accepted if favoured.

    A team that sends feedback on all that is deferred labels the audit's deferred images with it.
    `draw` is a random number for each, and `captured` counts the accepted and the deferred.
    """
    judged = {side: np.flatnonzero(deferred == side) for side in (0, 1) if captured[side]}
    plausible = [(len(r) + 2 * len(r) ** 0.5 + 2) / captured[side] for side, r in judged.items()]
    kept = np.zeros(len(deferred), bool)
    for side, rows in judged.items():
        kept[rows[draw[rows].argsort()][: math.ceil(min(plausible) * captured[side])]] = True
    return kept
