"""Fills the templates. The same evaluation always gives the same bytes."""

from base64 import b64encode

from jinja2 import Environment, PackageLoader, StrictUndefined

from service.core.promises import SCOPE
from training.evaluation import findings, wording
from training.evaluation.bootstrap import MIN_IMAGES
from training.evaluation.metrics import BINS
from training.evaluation.outcomes import title
from training.evaluation.report import charts
from training.evaluation.results import JPEG_QUALITY, OURS, Evaluation


def render(evaluation: Evaluation) -> str:
    templates = Environment(
        loader=PackageLoader("training.evaluation.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        percent=wording.percent,
        figure=wording.figure,
        interval=wording.interval,
        change=wording.change,
        detector_name=wording.detector_name,
        number="{:,}".format,
        base64=lambda content: b64encode(content).decode(),
    )
    templates.globals.update(
        charts=charts,
        findings=findings,
        stated=wording.stated,
        promise_title=title,
        MODELS=wording.MODEL_NAMES,
        METRICS=wording.METRICS,
        OURS=OURS,
        SCOPE=SCOPE,
        BINS=BINS,
        MIN_IMAGES=MIN_IMAGES,
        JPEG_QUALITY=JPEG_QUALITY,
    )
    return templates.get_template("page.html").render(evaluation=evaluation, **dict(evaluation))
