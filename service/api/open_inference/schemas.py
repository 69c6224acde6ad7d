"""The protocol's JSON objects."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Datatype = Literal["BOOL", "UINT8", "INT64", "FP32", "BYTES"]
Size = Annotated[int, Field(ge=0, lt=2**63)]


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
    source: str | None = Field(None, max_length=64)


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
