"""`demur export-queue` and `demur import-labels`: a review queue's way through Label Studio."""

import json
import os
import secrets
import shlex
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from urllib.parse import quote
from xml.etree import ElementTree

from pydantic import ConfigDict, Field, PositiveInt

from demur.bundle.folder import BundlePath, read_bundle, read_manifest
from demur.data.captures import CAPTURE_ID, DatabaseOptions, Purpose, is_capture_folder
from demur.data.exports import Record, names_in, read_records
from demur.data.labels import Capture, LabelStore
from demur.data.reviewed import refuse_another_models, refuse_several_models
from demur.data.text import read_text
from demur.data.verdicts import Verdict, checked_label, names_foreign
from demur.errors import DataError, InputError, StoreError
from demur.images.decoding import DecodeRule, picture_of
from demur.images.files import read_file
from demur.inference.predictor import bundle_id
from demur.options import Positional, Repeated
from demur.terminal import run_command

LEASE = 7 * 24 * 3600  # Seconds for which the review page hands out no exported image.

_FOREIGN = "(foreign)"
_CONTROLS = ("label", "choice")  # Ours, and that of Label Studio's own template.
_FILES_AN_UPLOAD = 100  # Label Studio's limit.
_FILTERED_FROM = 20  # Classes.


class QueueOptions(DatabaseOptions):
    model_config = ConfigDict(frozen=True, extra="forbid")

    captures: Annotated[Path, Positional] = Field(description="the capture folder")
    model: BundlePath = Field(description="the bundle in use, for its classes")


class ExportOptions(QueueOptions):
    """Write waiting captures as Label Studio tasks, with their images and a labelling interface."""

    queue: Purpose = Field(description="audit images go without the model's answer")
    out: Path = Field(description="a new folder")
    count: PositiveInt = Field(1000, description="the most images to take, in the queue's order")


class ImportOptions(QueueOptions):
    """Take in the labels of a Label Studio export, as JSON or JSON-MIN."""

    file: Annotated[Path, Positional] = Field(description="the export")
    new_class: Annotated[list[str] | None, Repeated] = Field(
        None, description="a class that the labels may add; give it once for each"
    )
    question: str | None = Field(
        None, description="the control whose answers are the labels (default: label, else choice)"
    )


def export_queue(options: ExportOptions) -> None:
    """The images are held for long only once they are written."""
    out, reviewer = options.out, f"label-studio-{secrets.token_hex(4)}"
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise DataError(f"{out} is in use. Give a new folder as --out.")
    bundle = read_bundle(options.model)
    manifest, written = bundle.manifest, []
    with _open(options) as store:
        classes = store.classes(manifest.labels)
        captures = store.lease(options.queue, reviewer, [bundle_id(bundle)], options.count)
        try:
            written = _write_tasks(out, captures, classes, manifest.decode)
        except OSError as error:
            raise DataError(f"Cannot write to {out}: {error.strerror}.") from error
        finally:
            store.hold([each.id for each in captures], reviewer, 0)
            store.hold(written, reviewer, LEASE)
    print(
        f"Wrote {len(written):,} tasks to {out}. In Label Studio, paste interface.xml as the "
        f"labelling interface, and upload the files in images/, at most {_FILES_AN_UPLOAD} at a "
        "time. Or, to keep the order and any suggestions, start it with\n"
        "  LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true\n"
        f"  LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT={shlex.quote(str(out.resolve().parent))}\n"
        f"add {out.resolve() / 'images'} as local storage, do not sync it, and import tasks.json."
    )


def _write_tasks(
    out: Path, captures: list[Capture], classes: list[str], rule: DecodeRule
) -> list[str]:
    """Returns the ids of those that could be read."""
    tasks = []
    for capture in captures:
        try:
            picture = picture_of(read_file(capture.path), rule)
        except InputError as error:
            print(f"Leaving out {capture.path}: {error}", file=sys.stderr)
            continue
        (out / "images").mkdir(parents=True, exist_ok=True)
        picture.save(out / "images" / f"{capture.id}.jpg", quality=95)
        tasks.append(_task(capture, f"{out.resolve().name}/images/{capture.id}.jpg"))
    if not tasks:
        raise DataError("No image of that queue is waiting, apart from any that reviewers hold.")
    (out / "tasks.json").write_text(json.dumps(tasks, indent=1), "utf-8")
    (out / "interface.xml").write_text(_interface(classes), "utf-8")
    return [task["data"]["capture_id"] for task in tasks]


@contextmanager
def _open(options: QueueOptions) -> Iterator[LabelStore]:
    if not is_capture_folder(options.captures):
        refuse_several_models(options.captures)
        raise DataError(f"{options.captures} is not a folder that `demur serve --capture` wrote.")
    refuse_another_models(options.captures, options.model)
    if sys.platform != "win32" and (options.captures / "audit").exists():
        owner = (options.captures / "audit").stat().st_uid
        if owner != os.geteuid():  # The service could not write the files that this one made.
            raise DataError(
                f"Run this as the user of {options.captures}'s service, number {owner}."
            )
    with closing(LabelStore(options.captures, options.database_url)) as store:
        if other := store.used_elsewhere():
            raise DataError(
                f"The queues of {options.captures} are in {other}. Give the same "
                "--review-database as its service has, or none if that has none."
            )
        try:
            store.open()
            yield store
        except StoreError as error:
            raise DataError(f"The label store of {options.captures} fails: {error}") from None


def _task(capture: Capture, image: str) -> dict[str, Any]:
    data = {"image": f"/data/local-files/?d={quote(image)}", "capture_id": capture.id}
    if capture.queue == "audit":
        return {"data": data}
    answer = capture.answer
    choice = {"type": "choices", "value": {"choices": [answer["label"]]}}
    result = [{"from_name": "label", "to_name": "image", **choice}]
    if answer["confidence"] is None:  # With one class, its label suggests nothing.
        return {"data": data}
    prediction = {"model_version": answer["model"], "score": answer["confidence"], "result": result}
    return {"data": data, "predictions": [prediction]}


def _interface(classes: Sequence[str]) -> str:
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name="image", value="$image", zoomControl="true")
    if len(classes) >= _FILTERED_FROM:
        ElementTree.SubElement(view, "Filter", name="filter", toName="label", minlength="0")
    choices = ElementTree.SubElement(view, "Choices", name="label", toName="image", required="true")
    for name in (*classes, _FOREIGN):
        ElementTree.SubElement(choices, "Choice", value=name)
    ElementTree.indent(view)
    return ElementTree.tostring(view, "unicode")


class Annotation(NamedTuple):
    choices: list[str]  # Empty where the task was skipped.
    time: float | None


def import_labels(options: ImportOptions) -> None:
    """Nothing is stored unless every label names a class."""
    annotated, unknown = _read_export(options.file, options.question)
    outcomes = Counter({"are of no capture in this folder": unknown})
    with _open(options) as store:
        classes = store.classes(read_manifest(options.model).labels)
        classes += [checked_label(name, classes, True, "") for name in options.new_class or ()]
        verdicts = {
            capture_id: {_verdict(name, classes) for each in annotations for name in each.choices}
            for capture_id, annotations in annotated.items()
        }
        for capture_id, given in verdicts.items():
            time = max((each.time for each in annotated[capture_id] if each.time), default=None)
            verdict = next(iter(given), Verdict("skipped"))
            if not (capture := store.get(capture_id)):
                outcome = "are of no capture in this folder"
            elif len(given) > 1:
                outcome = "have labels that disagree, and still wait"
            elif capture.verdict != verdict and time and time < capture.judged_at:
                outcome = "have a later verdict already"
            else:
                store.judge(capture_id, verdict, time)
                outcome = f"are {verdict.state}"
            outcomes[outcome] += 1
    summary = "; ".join(f"{count:,} {outcome}" for outcome, count in (+outcomes).items())
    if outcomes["are of no capture in this folder"] == outcomes.total():
        raise DataError(f"No annotated task of {options.file} is a capture in {options.captures}.")
    print(f"Of the annotated tasks: {summary}.")


def _verdict(name: str, classes: list[str]) -> Verdict:
    if name not in classes and names_foreign(name):
        return Verdict("foreign")
    return Verdict("labelled", checked_label(name, classes, False, f"give --new-class {name!r}"))


def _read_export(file: Path, question: str | None) -> tuple[dict[str, list[Annotation]], int]:
    """The annotations by capture, and how many annotated tasks name none."""
    records = read_records(file, read_text(file))
    questions = [question] if question else _questions(file, records)
    annotated: dict[str, list[Annotation]] = defaultdict(list)
    strangers = set()
    for data, answers in records:  # JSON-MIN has a flat row for each annotation, and no skips.
        try:
            fields = data if answers is None else answers
            given = names_in([fields.get(each) for each in questions])
            when = data.get("updated_at") or data.get("created_at")
            time = datetime.fromisoformat(when).timestamp() if when else None
        except (ValueError, TypeError) as error:
            raise DataError(f"{file} is not a Label Studio export ({error}).") from error
        if given or data.get("was_cancelled"):
            # Wherever it stands: an upload's name has a hash before it, and may have one after.
            if found := CAPTURE_ID.search(json.dumps(data)):
                annotated[found[0]].append(Annotation([name[-1] for name in given], time))
            else:
                strangers.add(str(data.get("image", data)))
    if not (annotated or strangers):
        raise DataError(f"{file} has no annotation under {questions}. --question names another.")
    return annotated, len(strangers)


def _questions(file: Path, records: Sequence[Record]) -> Sequence[str]:
    """JSON-MIN does not say whether `label` or `choice` is the answer, so they have to agree."""
    asked = sorted({key for each in records for key in each.answers or ()})
    if usual := [key for key in _CONTROLS if key in asked]:
        return usual[:1]
    if len(asked) > 1:
        raise DataError(f"{file} has answers to {asked}. Name the labels' one with --question.")
    return asked or _CONTROLS


def export(argv: Sequence[str] | None = None) -> None:
    run_command("demur export-queue", ExportOptions, export_queue, argv)


def read_back(argv: Sequence[str] | None = None) -> None:
    run_command("demur import-labels", ImportOptions, import_labels, argv)
