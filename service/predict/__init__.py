"""`demur predict`: answers files and folders, with no server."""

import os
import sys
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import tee

from service.core.answers import Answer
from service.core.bulk import predict_each
from service.core.bundle import read_bundle
from service.core.errors import DemurError
from service.core.flags import run_command
from service.core.predictor import Predictor
from service.predict.formats import Result, choose_format
from service.predict.options import PredictOptions
from service.predict.review import ReviewFolder
from service.predict.status import Status
from service.predict.walking import walk
from service.runtime.logs import silence_decoders
from service.runtime.memory import return_large_blocks_to_the_system

SOME_FAILED = 3
PIPE_CLOSED = 141  # What a shell shows for a program that SIGPIPE ended.


def main(argv: Sequence[str] | None = None) -> None:
    silence_decoders()
    return_large_blocks_to_the_system()
    run_command("demur predict", PredictOptions, predict, argv)


def predict(options: PredictOptions) -> None:
    predictor = Predictor(read_bundle(options.model), options, options.device)
    review = ReviewFolder(options.review) if options.review else None
    output = choose_format(options.format, predictor.manifest.classes)
    status = Status(lambda: sum(1 for _ in walk(options.paths, options.review)))
    for sentence in [*predictor.promises.shortfalls(), *predictor.manifest.caveats]:
        status.warn(sentence)
    with status, closing(_results(predictor, options)) as results:
        _write(output.header)
        for result in results:
            if review and result.deferred:
                result = _copied(result, review, status)
            _write(output.line(result))
            status.count(result)
    if "model" not in options.model_fields_set:
        status.say(f"Answered by the default model, {predictor.manifest.name}. See --model.")
    status.summarise(options.review)
    if status.troubled:
        sys.exit(SOME_FAILED)


def _results(predictor: Predictor, options: PredictOptions) -> Generator[Result, None, None]:
    listed, asked = tee(walk(options.paths, options.review))
    with closing(predict_each(predictor, (error or path for path, error in asked))) as outcomes:
        for (path, _), outcome in zip(listed, outcomes, strict=True):
            if isinstance(outcome, DemurError):
                yield Result(path, outcome)
            else:
                yield Result(path, Answer.of(outcome, predictor, options.top_k, options.members))


def _copied(result: Result, review: ReviewFolder, status: Status) -> Result:
    try:
        return replace(result, copy=review.keep(result.path))
    except DemurError as error:
        status.complain(result.path, str(error))
        return result


def _write(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except OSError as error:
        # Python flushes once more as it exits, and would complain of the same thing.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            sys.exit(PIPE_CLOSED)
        raise DemurError(f"Cannot write the answers: {error.strerror}.") from error
