"""`python -m training.evaluate`: the evidence for a bundle, on labelled and foreign images."""

if __name__ == "__main__":  # Ahead of the imports, so that the command can explain a missing extra.
    import sys

    from demur import cli

    cli.main(["evaluate", *sys.argv[1:]])
    sys.exit()

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from demur.bundle.folder import read_bundle
from demur.data.files import class_name, part_named
from demur.data.options import BundleDataOptions, DataOptions
from demur.data.samples import Dataset, Sample
from demur.data.seen import OutOfFoldAnswers, SeenImages
from demur.data.selection import traffic_since
from demur.data.sources import read_dataset
from demur.errors import DataError, SettingError
from demur.inference.predictor import Predictor
from demur.options import from_keywords
from demur.terminal import run_command, say, write
from demur.training.evaluation.assessment import assess
from demur.training.evaluation.inspection import assess_inspection
from demur.training.evaluation.report import destinations, render
from demur.training.evaluation.results import Evaluation, InspectionEvaluation
from demur.training.evaluation.selection import select
from demur.training.evaluation.terminal import print_evaluation
from demur.training.options import EvaluateOptions


def evaluate(options: EvaluateOptions) -> Evaluation | InspectionEvaluation:
    """Measures, and writes nothing."""
    bundle = read_bundle(options.model)
    predictor = Predictor(bundle, options, options.device)
    seen = SeenImages.read(options.model, bundle.manifest)
    answers = OutOfFoldAnswers.read(options.model, bundle.manifest)

    dataset = _read(options)
    classes, since = bundle.manifest.classes, traffic_since(dataset, predictor)
    if dataset.good:
        if options.ood or options.cifar_c or options.corrupted_images:
            raise SettingError(
                "An inspection is measured on good parts and defects in --data alone."
            )
        kinds = sorted({each.label for each in dataset.samples if each.has_class()} | {*classes})
        selection = select(dataset, kinds, seen, answers, since)
        return assess_inspection(predictor, selection, options.examples, options.seed)
    selection = select(dataset, classes, seen, answers, since)
    foreign = _read_foreign(options)
    return assess(
        predictor,
        selection,
        foreign,
        corrupted_images=options.corrupted_images,
        cifar_c=options.cifar_c,
        examples=options.examples,
        seed=options.seed,
    )


def report(options: EvaluateOptions) -> None:
    json_file, html_file = destinations(options)
    evaluation = evaluate(options)
    write(json_file, f"{evaluation.model_dump_json(indent=2)}\n")
    write(html_file, render(evaluation))
    print_evaluation(evaluation)
    say(f"\nWrote {html_file} and {json_file}.")


def _read(options: DataOptions) -> Dataset:
    """A folder named `test` says too little, so it takes its parent's name as well."""
    dataset = read_dataset(options)
    parent = Path(options.data).expanduser().resolve().parent.name
    name = f"{parent}/{dataset.name}" if part_named(dataset.name) else dataset.name
    return replace(dataset, name=class_name(name))


def _read_foreign(options: EvaluateOptions) -> dict[str, list[Sample]]:
    """Of divided data, the last part: that is what published figures use."""
    sets: dict[str, list[Sample]] = {}
    for number, source in enumerate(dict.fromkeys(options.ood or []), start=1):
        try:
            dataset = _read(_foreign_options(source, options))
        except (DataError, SettingError) as error:
            message = str(error).replace("--data", "--ood").replace("`data`", "--ood")
            raise DataError(message) from error
        taken = dataset.name in (*sets, "blank", "noise")
        name = f"{dataset.name} ({number})" if taken else dataset.name
        sets[name] = dataset.test or dataset.validation or dataset.train
    return sets


def _foreign_options(source: str, options: EvaluateOptions) -> DataOptions:
    """The flags that name columns and groups are about `--data` alone."""
    exclude = options.exclude if os.path.isdir(source) else None  # noqa: PTH112
    shared = {
        "model": options.model,
        "encoding": options.encoding,
        "exclude": exclude,
        "cache": options.cache,
    }
    return from_keywords(BundleDataOptions, {"data": source, **shared})


def main(argv: Sequence[str] | None = None) -> None:
    run_command("demur evaluate", EvaluateOptions, report, argv)
