"""`python -m training.evaluate`: the evidence for a bundle, on labelled and foreign images."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from service.core.bundle import read_bundle, read_extra
from service.core.flags import run_command
from service.core.predictor import Predictor
from training.cache import Cache, default_folder
from training.data.files import class_name, part_named
from training.data.samples import Dataset, Sample
from training.data.sources import DataOptions, read_dataset
from training.errors import DataError
from training.evaluation.assessment import assess
from training.evaluation.destinations import destinations, write
from training.evaluation.options import EvaluateOptions
from training.evaluation.report.page import render
from training.evaluation.results import Evaluation
from training.evaluation.seen import SEEN, Seen
from training.evaluation.selection import select
from training.evaluation.summary import print_evaluation
from training.progress import say


def evaluate(options: EvaluateOptions) -> Evaluation:
    """Measures, and writes nothing."""
    bundle = read_bundle(options.model)
    predictor = Predictor(bundle, options)
    record = read_extra(options.model, bundle.manifest, SEEN)
    seen = Seen.from_bytes(record) if record else None
    cache = Cache(options.cache or default_folder())

    selection = select(_read(options, cache), bundle.manifest.classes, seen)
    foreign = _read_foreign(options.ood or [], cache)
    if selection.foreign:
        foreign[f"{selection.dataset.name}, marked as foreign"] = selection.foreign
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


def _read(options: DataOptions, cache: Cache) -> Dataset:
    """A folder named `test` says too little, so it takes its parent's name as well."""
    dataset = read_dataset(options, cache, keep_loose=True)
    parent = Path(options.data).expanduser().resolve().parent.name
    name = f"{parent}/{dataset.name}" if part_named(dataset.name) else dataset.name
    return replace(dataset, name=class_name(name))


def _read_foreign(sources: Sequence[str], cache: Cache) -> dict[str, list[Sample]]:
    """Of divided data, the last part: that is what published figures use."""
    sets: dict[str, list[Sample]] = {}
    for number, source in enumerate(dict.fromkeys(sources), start=1):
        try:
            dataset = _read(DataOptions(data=source), cache)
        except DataError as error:
            raise DataError(str(error).replace("--data", "--ood")) from error
        taken = dataset.name in (*sets, "blank", "noise")
        name = f"{dataset.name} ({number})" if taken else dataset.name
        sets[name] = dataset.test or dataset.validation or dataset.train
    return sets


def main(argv: Sequence[str] | None = None) -> None:
    run_command("demur evaluate", EvaluateOptions, report, argv)


if __name__ == "__main__":
    main()
