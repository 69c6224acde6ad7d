"""The Open Inference Protocol's wire format: its JSON objects and binary tensors, in and out."""

import json
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Response
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from demur.errors import InputError
from demur.images.decoding import DecodeRule
from demur.inference.predictor import Prediction, Predictor
from demur.service.api.requests import Source, check_count, from_base64, load_json
from demur.tensors import Pixels

Datatype = Literal["BOOL", "UINT8", "INT64", "FP32", "BYTES"]
Size = Annotated[int, Field(ge=0, lt=2**63)]

JSON_LENGTH = "Inference-Header-Content-Length"
MAX_JSON_VALUES = 2**20

_ELEMENT_LENGTH = struct.Struct("<I")

Images = Sequence[bytes | Pixels]

_DTYPES: dict[Datatype, str] = {"BOOL": "?", "INT64": "<i8", "FP32": "<f4", "BYTES": "O"}


class _Sent(BaseModel):
    """Unknown parameters are ignored, as the protocol leaves them to each server."""

    model_config = ConfigDict(strict=True)


class InputParameters(_Sent):
    binary_data_size: Size | None = None


class Input(_Sent):
    name: str
    shape: list[Size] = Field(min_length=1, max_length=8)
    datatype: str
    parameters: InputParameters = InputParameters()
    data: list[Any] | None = None


class OutputParameters(_Sent):
    binary_data: bool | None = None
    classification: Size = 0


class RequestedOutput(_Sent):
    name: str
    parameters: OutputParameters = OutputParameters()


class RequestParameters(_Sent):
    binary_data_output: bool = False
    source: Source | None = None


class InferenceRequest(_Sent):
    id: str | None = Field(None, max_length=1024)
    parameters: RequestParameters = RequestParameters()
    # Bounded, because each bad entry costs an error object.
    inputs: list[Input] = Field(max_length=64)
    outputs: list[RequestedOutput] = Field([], max_length=64)


class TensorMetadata(BaseModel):
    name: str
    datatype: Datatype
    shape: list[int]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str = "onnx_onnxv1"
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class ServerMetadata(BaseModel):
    name: str = "demur"
    version: str
    extensions: list[str] = ["binary_tensor_data", "classification"]


def malformed(message: str) -> InputError:
    return InputError("malformed_request", message)


def read_request(
    body: bytes, json_length: str | None, max_depth: int
) -> tuple[InferenceRequest, memoryview]:
    """The request object, and the binary data after it."""
    end = len(body) if json_length is None else _length(json_length, len(body))
    document = load_json(body[:end], MAX_JSON_VALUES, max_depth, "Send the tensor as binary data.")
    if not isinstance(document, dict):
        raise malformed('The body must be a JSON object with "inputs".')
    try:
        return InferenceRequest.model_validate(_without_nulls(document)), memoryview(body)[end:]
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise malformed(f"{'.'.join(map(str, first['loc']))}: {first['msg']}.") from None


def write_response(document: dict[str, Any], binary: list[bytes]) -> Response:
    head = json.dumps(document, separators=(",", ":")).encode()
    if not binary:
        return Response(head, media_type="application/json")
    return Response(
        b"".join([head, *binary]),
        headers={JSON_LENGTH: str(len(head))},
        media_type="application/octet-stream",
    )


def pack_elements(elements: Iterable[bytes]) -> bytes:
    """A BYTES tensor: each element after its length."""
    return b"".join(_ELEMENT_LENGTH.pack(len(element)) + element for element in elements)


def unpack_elements(data: memoryview) -> Iterator[bytes]:
    while data:
        start = _ELEMENT_LENGTH.size
        end = start + int.from_bytes(data[:start], "little")
        if end > len(data):
            raise malformed(
                "A BYTES element is cut short. Put each file's length before it, in 4 bytes, "
                "little-endian."
            )
        yield bytes(data[start:end])
        data = data[end:]


def _length(header: str, most: int) -> int:
    if not (header.isdecimal() and len(header) < 20 and 0 < int(header) <= most):
        raise malformed(f"{JSON_LENGTH} must be the length of the JSON object, from 1 to {most}.")
    return int(header)


def _without_nulls(part: dict[str, Any]) -> dict[str, Any]:
    """Some clients write null for an optional field that they leave out."""
    part = {key: value for key, value in part.items() if value is not None}
    for key in ("inputs", "outputs"):
        if isinstance(part.get(key), list):
            part[key] = [_without_nulls(x) if isinstance(x, dict) else x for x in part[key]]
    return part


def describe_inputs(rule: DecodeRule) -> list[TensorMetadata]:
    """A region's pixels alone could not be captured as a frame, and so never teach."""
    files = TensorMetadata(name="image", datatype="BYTES", shape=[-1])
    pixels = TensorMetadata(name="pixels", datatype="UINT8", shape=[-1, *rule.shape])
    return [files] if rule.region else [files, pixels]


def read_images(
    inputs: list[Input], binary: memoryview, rule: DecodeRule, max_images: int
) -> Images:
    tensor = _the_input(inputs, rule)
    count = tensor.shape[0]
    if not count:
        raise InputError("missing_image", "The input tensor holds no image.")
    check_count(count, max_images)
    _check_data(tensor, binary)
    return _files(tensor, binary) if tensor.name == "image" else _pixels(tensor, binary)


def of_image(position: int, error: Exception) -> Exception:
    """A tensor has no place for an error, so the request fails and names the image."""
    if isinstance(error, InputError):
        return InputError(error.code, f"Image {position}: {error}")
    return error


def _the_input(inputs: list[Input], rule: DecodeRule) -> Input:
    files, *_ = taken = describe_inputs(rule)
    if len(inputs) == 1:
        tensor = inputs[0]
        sent = tensor.name, tensor.datatype, tensor.shape[1:]
        as_a_column = files.name, files.datatype, [1]  # As clients of a batching Triton send it.
        if sent in [as_a_column, *((x.name, x.datatype, x.shape[1:]) for x in taken)]:
            return tensor
    found = " and ".join(map(_signature, inputs[:2])) or "none"
    raise malformed(
        f"Send one input: image files as {', or '.join(map(_signature, taken))}. "
        f"The request has {found}."
    )


def _signature(tensor: Input | TensorMetadata) -> str:
    return f"{tensor.name[:40]!r} {tensor.datatype[:10]!r} {tensor.shape}"


def _check_data(tensor: Input, binary: memoryview) -> None:
    size = tensor.parameters.binary_data_size
    if (size is None) == (tensor.data is None):
        raise malformed("The input needs `data` or the parameter `binary_data_size`, and not both.")
    if len(binary) != (size or 0):
        raise malformed(
            f"The input declares {size or 0:,} bytes of binary data, and {len(binary):,} follow "
            f"the JSON. Check `binary_data_size` and the header {JSON_LENGTH}."
        )


def _files(tensor: Input, binary: memoryview) -> list[bytes]:
    elements = unpack_elements(binary) if tensor.data is None else _from_text(tensor.data)
    files = list(islice(elements, tensor.shape[0] + 1))
    _check_length(tensor, len(files))
    return files


def _from_text(data: list[Any]) -> Iterator[bytes]:
    for position, text in enumerate(_flatten(data)):
        file = from_base64(text)
        if isinstance(file, InputError):
            raise of_image(position, file)
        yield file


def _pixels(tensor: Input, binary: memoryview) -> list[Pixels]:
    values = binary if tensor.data is None else _to_bytes(tensor.data)
    _check_length(tensor, len(values))
    # Copies, so that an image which waits for capture does not keep the whole body alive.
    return [image.copy() for image in np.frombuffer(values, np.uint8).reshape(tensor.shape)]


def _to_bytes(data: list[Any]) -> bytes:
    try:
        return bytes(_flatten(data))
    except (TypeError, ValueError):
        raise malformed(
            "UINT8 data must be whole numbers from 0 to 255. The model scales them itself."
        ) from None


def _flatten(data: list[Any]) -> Iterator[Any]:
    for item in data:
        if isinstance(item, list):
            yield from _flatten(item)
        else:
            yield item


def _check_length(tensor: Input, length: int) -> None:
    needed = math.prod(tensor.shape)
    if length != needed:
        raise malformed(
            f"The shape {tensor.shape} takes {needed:,} elements, and the data has "
            f"{'more' if length > needed else 'fewer'}."
        )


_KEPT_WITH_ONE_CLASS = ("label", "index", "ood", "ood_score", "ood_p_value", "defer", "reasons")


@dataclass(frozen=True)
class _Column:
    datatype: Datatype
    row: Callable[[Any], Any]  # Of one image's prediction, or of its capture's id.
    shape: tuple[int, ...] = ()

    def tensor(self, images: Sequence[Prediction | str | None]) -> NDArray[Any]:
        return np.array([self.row(each) for each in images], _DTYPES[self.datatype])


class OutputTensors:
    """What one model can be asked for."""

    def __init__(self, predictor: Predictor, captures: bool) -> None:
        """A tensor has no null, so an output that has no meaning for the model is left out."""
        manifest = predictor.manifest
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
        if k == 1:
            self._columns = {name: self._columns[name] for name in _KEPT_WITH_ONE_CLASS}
        elif not predictor.promises.has_sets:
            del self._columns["prediction_set"]
        if captures:
            self._columns["capture_id"] = _Column("BYTES", lambda capture_id: capture_id or "")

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
        self,
        request: InferenceRequest,
        predictions: Sequence[Prediction],
        capture_ids: Sequence[str | None],
    ) -> tuple[list[dict[str, Any]], list[bytes]]:
        """The response's `outputs`, and the data of those that are binary."""
        entries, binary = [], []
        for output in request.outputs or [RequestedOutput(name=name) for name in self._columns]:
            column = self._column(output)
            tensor = column.tensor(capture_ids if output.name == "capture_id" else predictions)
            entry: dict[str, Any] = {
                "name": output.name,
                "datatype": column.datatype,
                "shape": tensor.shape,
            }
            as_binary = output.parameters.binary_data
            if request.parameters.binary_data_output if as_binary is None else as_binary:
                binary.append(_tensor_bytes(tensor))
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


def _tensor_bytes(tensor: NDArray[Any]) -> bytes:
    if tensor.dtype == object:
        return pack_elements(text.encode() for text in tensor.flat)
    return tensor.tobytes()
