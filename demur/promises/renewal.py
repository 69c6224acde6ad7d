"""Making a bundle's promises anew: on today's traffic, and with no limit loosened unasked."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeVar, get_args

import numpy as np
from pydantic import Field, model_validator

from demur.errors import PromiseError
from demur.options import flag
from demur.promises.change import last_change
from demur.promises.eligibility import audit_alone, may_certify, why_void
from demur.promises.evidence import (
    DEFECT_LABEL,
    GOOD,
    SKIPPED,
    Calibration,
    History,
    Origin,
    Rows,
    is_defect,
)
from demur.promises.rates import DEFAULT_OOD_RATE, Promise, Promises, Rates
from demur.promises.risk_control import NO_LABELS, Certificate, refusal, refuse
from demur.promises.standing import stated, title
from demur.promises.terms import Caveat, HeldLimit, Terms
from demur.promises.thresholds import fewest_images
from demur.tensors import Mask

AnyTerms = TypeVar("AnyTerms", bound=Terms)


CertifyOn = Literal["auto", "new", "all"]


def choose_rows(
    scored: Rows,
    images: History,
    terms: AnyTerms,
    certify_on: CertifyOn = "auto",
    is_new: Mask | bool = True,
    added: Sequence[str] = (),
) -> tuple[Rows, AnyTerms]:
    """The rows that set the thresholds, and the terms with the caveats that are true of them.

    `scored` are the held-out ones among all the `images`, and `added` the classes of any update.
    If too few may certify, they all set the thresholds, and a caveat voids the promises.
    """
    since = last_change(scored[may_certify(scored)], since=terms.since, inspects=terms.inspects)
    eligible = may_certify(scored, since * (certify_on != "all"))
    audited = is_new & (scored.origin == Origin.AUDIT)
    if audited.any() and not eligible[audited].any():  # Nothing says if a later folder is today's.
        eligible[:] = False
    if certify_on != "all" and not terms.inspects and audit_alone(images, since):
        eligible &= scored.origin == Origin.AUDIT
    if certify_on == "new":
        eligible &= is_new
    needed = ~(is_defect(scored.label) & terms.inspects)  # Good parts certify with no defect.
    if void := why_void(scored[needed], eligible[needed], since):
        return scored, terms.model_copy(update={"since": since, "caveats": [void]})
    rows, caveats = scored[eligible], []
    if earlier := np.sum(eligible & ~(is_new & (scored.time >= since))):
        caveats.append(Caveat(kind="mixed", images=len(rows) - earlier, others=earlier))
    kinds = {terms.classes[index] for index in rows.label[rows.label > GOOD]}
    if terms.inspects and kinds and DEFECT_LABEL not in kinds:  # That one may be of any kind.
        added = [kind for kind in terms.classes if kind not in (terms.good, DEFECT_LABEL)]
    if untested := [name for name in added if terms.index(name) not in rows.label]:
        caveats.append(Caveat(kind="untested", classes=untested))
    return rows, terms.model_copy(update={"since": since, "caveats": caveats})


class Renewal(Rates):
    certify_on: CertifyOn = Field(
        "auto",
        description="the images that set the thresholds: auto takes those since the traffic last "
        "changed, new only the given ones among those, and all every one that is held out",
    )
    auto: frozenset[HeldLimit] = Field(frozenset(), exclude=True)  # Limits that may loosen.

    @model_validator(mode="before")
    @classmethod
    def _read_auto(cls, given: dict[str, Any]) -> dict[str, Any]:
        auto = {name for name in get_args(HeldLimit) if str(given.get(name)).lower() == "auto"}
        return given | dict.fromkeys(auto) | {"auto": auto}

    def terms(self, terms: AnyTerms, old: Certificate) -> AnyTerms:
        """`terms`, with the rates of the `old` bundle, and its other limits held."""
        rates, held = self.over(old.terms.rates), dict(old.terms.held)
        for name in get_args(HeldLimit):
            promise = getattr(old.promises, name)
            if promise and promise.certified:  # `auto` aims to win it back.
                held[name] = min(promise.rate, held.get(name, 1) if name in self.auto else 1)
            if name in self.auto and (stored := getattr(rates, name)):
                held[name], rates = stored, rates.model_copy(update={name: None})
        if self.max_defer not in (None, old.terms.rates.max_defer):  # It replaces `max_error`.
            held.pop("max_error", None)
        return terms.model_copy(update={"rates": rates, "held": held})

    def certify(self, calibration: Calibration, terms: Terms, old: Certificate) -> Certificate:
        """Raises PromiseError unless the images hold every limit that is in force or asked for."""
        if terms.obstacle and (terms.held or self.auto):
            least = fewest_images(min(terms.held.values(), default=DEFAULT_OOD_RATE))
            raise PromiseError(f"{terms.caveats[0]} The limits need at least {least:,} labels.")
        firm = {n: r for n, r in terms.held.items() if n not in self.auto and not getattr(self, n)}
        pinned = Certificate(calibration, _pinned(terms, firm))
        refusals = dict(self._refusals(pinned, old, firm.get("max_error", 1)))
        failed = {name for name, _ in refusals}
        remedy = "Label more images"
        if skipped := np.sum(calibration.rows.label == SKIPPED):
            remedy += f" (the {skipped:,} that were skipped count as wrong where they are accepted)"
        remedy += ", or give a looser rate"
        if flags := [f"{flag(n)} auto" for n in get_args(HeldLimit) if n in failed - self.auto]:
            remedy += f". To accept what these allow, give {' '.join(flags)}"
        refuse(list(refusals.values()), f"{remedy}.")
        return Certificate(calibration, terms)

    def _refusals(
        self, new: Certificate, old: Certificate, held_error: float
    ) -> Iterator[tuple[tuple[str, str | None], str]]:
        """A calibration with no labels lets the promises that need them lapse."""
        for name, label, promise in new.promises.each():
            before, asked = old.promises.get(name, label), self.states(name, label)
            binds = (
                new.rates.states(name, label) or name in self.auto or (before and before.certified)
            )
            if not promise.certified and (asked or (binds and promise.obstacle != NO_LABELS)):
                yield (
                    (name, label),
                    refusal(name, label, promise, ", the limit in force," * (not asked)),
                )
            elif name == "max_error" and promise.certified and promise.rate > held_error:
                allowed = f"these images allow an error of {promise.rate:.2g}"
                yield (name, label), f"Within --max-defer, {allowed}; {held_error:.2g} is in force."


def _pinned(terms: Terms, limits: dict[HeldLimit, float]) -> Terms:
    """With held limits as stated rates, which are certified as they are or not at all."""
    ood_rate, max_error = limits.get("ood_rate"), limits.get("max_error")
    if capacity := terms.rates.max_defer:  # It sets the threshold, on which `max_error` reports.
        ood_rate, max_error = ood_rate and min(ood_rate, capacity / 2), None
    rates = terms.rates.over(Rates(ood_rate=ood_rate, max_error=max_error))
    return terms.model_copy(update={"rates": rates})


def looser_promises(old: Promises, new: Promises) -> Iterator[str]:
    """A sentence for each certified promise that is loosened, no longer certified, or gone."""
    for name, label, before in old.each():
        after = new.get(name, label)
        if before.certified and not (after and _is_as_strict(name, after, before)):
            yield (
                f"{title(name, label, old.good)}: the new bundle promises less. "
                f"{stated(name, before)} becomes {stated(name, after) or 'no promise'}."
            )


def _is_as_strict(name: str, after: Promise, before: Promise) -> bool:
    lost = (after.rate - before.rate) * (-1 if name.endswith("coverage") else 1)
    return after.certified and lost <= 0
