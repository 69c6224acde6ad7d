"""The evaluation of an inspection: false alarms, escapes, and what other limits would cost."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from demur.data.samples import natural_order
from demur.data.selection import history_of, run_on
from demur.errors import PromiseError
from demur.images.decoding import frame_size, picture_of
from demur.inference.predictor import Predictor
from demur.inference.regions import draw_regions
from demur.promises.definitions import Outcomes
from demur.promises.evidence import GOOD, Rows
from demur.promises.rates import Rates
from demur.promises.risk_control import Certificate
from demur.promises.standing import Share, check_promises, inspection_summary, share_of
from demur.tensors import Mask
from demur.training.evaluation.intervals import estimate, resample
from demur.training.evaluation.metrics import Ranking
from demur.training.evaluation.ood import histogram
from demur.training.evaluation.results import (
    Images,
    InspectionEvaluation,
    OtherLimit,
    Picture,
)
from demur.training.evaluation.robustness import saved
from demur.training.evaluation.selection import Selection

OTHER_RATES = {"ood_rate": (0.01, 0.02, 0.05, 0.1), "max_escape": (0.01, 0.05, 0.1, 0.2)}

_SIDE = 768


def assess_inspection(
    predictor: Predictor, selection: Selection, examples: int, seed: int
) -> InspectionEvaluation:
    manifest, certificate, samples = predictor.manifest, predictor.certificate, selection.samples
    out_of_fold = selection.out_of_fold
    rows = Rows.of(out_of_fold or run_on(predictor, samples), history_of(samples, manifest.classes))
    outcomes, is_good = predictor.rule.outcomes(rows), rows.label == GOOD
    labels, scores = np.array([each.label for each in samples], object), rows.ood_score
    auroc = spread = None
    if is_good.any() and not is_good.all():
        ranking = Ranking(scores[is_good], scores[~is_good])
        auroc = estimate(
            resample(ranking.measure, [is_good.sum(), np.sum(~is_good)], seed)["auroc"]
        )
        spread = histogram(scores[is_good], scores[~is_good], "asinh")

    def pictures(which: Mask) -> list[Picture]:
        chosen = [row for row in np.argsort(-scores, kind="stable") if which[row]][:examples]
        return [_picture(predictor, selection, outcomes, rows, row) for row in chosen]

    galleries = {
        "Defects that pass": ~is_good & ~outcomes.deferred,
        "Defects that are caught": ~is_good & outcomes.deferred,
        "Good parts sent to a person": is_good & outcomes.deferred,
    }
    sent, passed = _shares(outcomes)
    return InspectionEvaluation(
        model=predictor.id,
        provenance=manifest.provenance,
        method=manifest.method,
        good=manifest.classes[GOOD],
        images=Images(
            data=selection.dataset.name,
            count=len(samples),
            out_of_fold=bool(out_of_fold),
            explanation=selection.explanation,
            doubts=selection.doubts,
        ),
        summary=inspection_summary(certificate, outcomes),
        caveats=certificate.caveats,
        promises=check_promises(certificate, outcomes, np.full(len(rows), not out_of_fold)),
        good_deferred=sent,
        escaped=passed,
        auroc=auroc,
        histogram=spread,
        kinds={
            kind: share_of(~outcomes.deferred[labels == kind])
            for kind in natural_order({*labels[~is_good]})
        },
        other_limits=list(_other_limits(certificate)),
        examples={name: pictures(which) for name, which in galleries.items() if examples},
    )


def _shares(outcomes: Outcomes) -> Sequence[Share | None]:
    """The good parts that go to a person, and the defects that pass."""
    events = outcomes.good_deferred.counted, outcomes.escaped.counted
    return [share_of(each) if len(each) else None for each in events]


def _other_limits(certificate: Certificate) -> Iterator[OtherLimit]:
    """Those that the calibration images can certify, each with the others left as they are."""
    calibration = certificate.calibration
    terms = certificate.terms.model_copy(update={"rates": certificate.rates})
    for name, rates in OTHER_RATES.items():
        for rate in rates:
            label = terms.good if name == "max_escape" else None
            asked = Rates.model_validate({name: {label: rate} if label else rate})
            with suppress(PromiseError):
                rule = Certificate(calibration, terms, asked).rule
                sent, passed = _shares(rule.outcomes(calibration.labelled))
                yield OtherLimit(
                    name=name, label=label, rate=rate, good_deferred=sent, escaped=passed
                )


def _picture(
    predictor: Predictor, selection: Selection, outcomes: Outcomes, rows: Rows, row: int
) -> Picture:
    sample, rule = selection.samples[row], predictor.manifest.decode
    source, flags = sample.source, (outcomes.ood[row], outcomes.deferred[row])
    regions = predictor.explainer.explain(sample.pixels(rule), *flags, source).regions or []
    drawn = draw_regions(picture_of(source, rule, _SIDE), regions, frame_size(source))
    return Picture(
        name=selection.dataset.name_of(sample),
        label=sample.label,
        ood_score=rows.ood_score[row],
        regions=regions,
        jpeg=saved(drawn, "JPEG", quality=88),
    )
