"""Scores a server's answers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from demur.training.evaluation.metrics import accuracy, ece, nll

Answers = Sequence[dict[str, Any]]


def share(answers: Answers, flag: str) -> float:
    return float(np.mean([answer[flag] for answer in answers]))


def score(answers: Answers, truth: Sequence[str], model: dict[str, Any]) -> dict[str, str]:
    """`model` is the body of GET /model."""
    labels = np.array([model["classes"].index(name) for name in truth])
    probabilities = np.zeros((len(answers), len(model["classes"])))
    for row, answer in zip(probabilities, answers, strict=True):
        for entry in answer["probabilities"]:
            row[entry["index"]] = entry["probability"]
    cases = list(zip(answers, truth, strict=True))
    wrong = [answer["label"] != name for answer, name in cases if not answer["defer"]]
    covered = [name in answer["prediction_set"] for answer, name in cases]

    def beside_promise(measured: float, name: str) -> str:
        promise = model["promises"][name]
        remark = "" if promise["certified"] else ", not certified"
        return f"{measured:.2%} (promised {promise['rate']:.2%}{remark})"

    return {
        "images": f"{len(answers):,}",
        "accuracy": f"{accuracy(probabilities, labels):.2%}",
        "NLL": f"{nll(probabilities, labels):.4f}",
        "ECE": f"{ece(probabilities, labels):.4f}",
        "flagged as foreign": beside_promise(share(answers, "ood"), "ood_rate"),
        "answered without deferral": f"{1 - share(answers, 'defer'):.2%}",
        "wrong among those": beside_promise(sum(wrong) / max(1, len(wrong)), "max_error"),
        "true class in the set": beside_promise(float(np.mean(covered)), "coverage"),
    }


def print_figures(figures: dict[str, str]) -> None:
    for name, figure in figures.items():
        print(f"{name:<34}{figure}")
