"""The fields of an answer, as tensors with a row for each image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from service.api.open_inference.bodies import malformed, pack_elements
from service.api.open_inference.schemas import (
    Datatype,
    InferenceRequest,
    RequestedOutput,
    TensorMetadata,
)
from service.core.decisions import Prediction
from service.core.manifest import Manifest

_DTYPES: dict[Datatype, str] = {"BOOL": "?", "INT64": "<i8", "FP32": "<f4", "BYTES": "O"}


@dataclass(frozen=True)
class _Column:
    datatype: Datatype
    row: Callable[[Prediction], Any]
    shape: tuple[int, ...] = ()

    def tensor(self, predictions: Sequence[Prediction]) -> NDArray[Any]:
        return np.array([self.row(each) for each in predictions], _DTYPES[self.datatype])


class OutputTensors:
    """What one model can be asked for."""

    def __init__(self, manifest: Manifest) -> None:
        self._classes = labels = manifest.classes
        k, m = len(labels), len(manifest.members)
        self._columns = {
            "label": _Column("BYTES", lambda p: labels[p.index]),
            "index": _Column("INT64", lambda p: p.index),
            "confidence": _Column("FP32", lambda p: p.confidence),
            "probabilities": _Column("FP32", lambda p: p.probabilities, (k,)),
            "member_probabilities": _Column("FP32", lambda p: p.member_probabilities, (m, k)),
            "member_weights": _Column("FP32", lambda p: p.member_weights, (m,)),
            "prediction_set": _Column("BOOL", lambda p: np.isin(range(k), p.prediction_set), (k,)),
            "total": _Column("FP32", lambda p: p.total),
            "mean_entropy": _Column("FP32", lambda p: p.mean_entropy),
            "mean_kl": _Column("FP32", lambda p: p.mean_kl),
            "variance": _Column("FP32", lambda p: p.variance),
            "ood": _Column("BOOL", lambda p: p.ood),
            "ood_score": _Column("FP32", lambda p: p.ood_score),
            "ood_p_value": _Column("FP32", lambda p: p.ood_p_value),
            "defer": _Column("BOOL", lambda p: p.defer),
            "reasons": _Column("BYTES", lambda p: ",".join(p.reasons)),
        }

    def describe(self) -> list[TensorMetadata]:
        return [
            TensorMetadata(name=name, datatype=column.datatype, shape=[-1, *column.shape])
            for name, column in self._columns.items()
        ]

    def check(self, wanted: list[RequestedOutput]) -> None:
        for output in wanted:
            if output.name not in self._columns:
                raise malformed(
                    f"There is no output {output.name[:40]!r}. Ask for any of "
                    f"{', '.join(self._columns)}."
                )
            if output.parameters.classification and output.name != "probabilities":
                raise malformed("Only the output 'probabilities' takes `classification`.")
        if len({output.name for output in wanted}) < len(wanted):
            raise malformed("Ask for each output only once.")

    def write(
        self, request: InferenceRequest, predictions: Sequence[Prediction]
    ) -> tuple[list[dict[str, Any]], list[bytes]]:
        """The response's `outputs`, and the data of those that are binary."""
        entries, binary = [], []
        for output in request.outputs or [RequestedOutput(name=name) for name in self._columns]:
            column = self._column(output)
            tensor = column.tensor(predictions)
            entry: dict[str, Any] = {
                "name": output.name,
                "datatype": column.datatype,
                "shape": tensor.shape,
            }
            as_binary = output.parameters.binary_data
            if request.parameters.binary_data_output if as_binary is None else as_binary:
                binary.append(_to_bytes(tensor))
                entry["parameters"] = {"binary_data_size": len(binary[-1])}
            else:
                entry["data"] = tensor.ravel().tolist()
            entries.append(entry)
        return entries, binary

    def _column(self, output: RequestedOutput) -> _Column:
        if count := output.parameters.classification:
            return _Column("BYTES", lambda prediction: self._most_probable(prediction, count))
        return self._columns[output.name]

    def _most_probable(self, prediction: Prediction, count: int) -> list[str]:
        """In the form of Triton's classification extension."""
        ranking = np.argsort(-prediction.probabilities, kind="stable")[:count]
        return [f"{prediction.probabilities[i]:f}:{i}:{self._classes[i]}" for i in ranking]


def _to_bytes(tensor: NDArray[Any]) -> bytes:
    if tensor.dtype == object:
        return pack_elements(text.encode() for text in tensor.flat)
    return tensor.tobytes()
