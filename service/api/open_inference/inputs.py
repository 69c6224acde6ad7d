"""The images in a request's input tensor: encoded files, or the model's own pixels."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from service.api.json_bodies import from_base64
from service.api.open_inference.bodies import JSON_LENGTH, malformed, unpack_elements
from service.api.open_inference.schemas import Input, TensorMetadata
from service.api.uploads import check_count
from service.core.arrays import Pixels
from service.core.errors import InputError
from service.core.images import DecodeRule

Images = Sequence[bytes | Pixels]


def describe_inputs(rule: DecodeRule) -> list[TensorMetadata]:
    return [
        TensorMetadata(name="image", datatype="BYTES", shape=[-1]),
        TensorMetadata(name="pixels", datatype="UINT8", shape=[-1, *rule.shape]),
    ]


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
    files, pixels = describe_inputs(rule)
    if len(inputs) == 1:
        tensor = inputs[0]
        sent = tensor.name, tensor.datatype, tensor.shape[1:]
        as_a_column = files.name, files.datatype, [1]  # As clients of a batching Triton send it.
        if sent in [as_a_column, *((x.name, x.datatype, x.shape[1:]) for x in (files, pixels))]:
            return tensor
    found = " and ".join(map(_signature, inputs[:2])) or "none"
    raise malformed(
        f"Send one input: image files as {_signature(files)}, or {_signature(pixels)}. "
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
