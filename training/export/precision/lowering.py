"""The one way from fp32 to any other precision."""

from collections.abc import Sequence

from onnx import ModelProto

from service.core.arrays import Pixels
from service.core.devices import Precision
from training.errors import ExportError
from training.export.convert import quiet
from training.export.graphs import Runner, prune, replace, strip_metadata
from training.export.precision.body import simplified
from training.export.precision.fp16 import to_fp16
from training.export.precision.int8 import to_int8


def lower(exposed: ModelProto, precision: Precision, batches: Sequence[Pixels]) -> ModelProto:
    """The same inputs and outputs. `batches` show the range of the activations."""
    if precision == "fp32":
        return exposed
    convert = to_fp16 if precision == "fp16" else to_int8
    try:
        with quiet():
            model = convert(simplified(exposed), batches)
        _tidy(model, exposed)
        Runner(model)(batches[0])
    except Exception as error:  # onnxruntime's errors share no narrower base.
        cause = " ".join(str(error).split()).rstrip(".")
        raise ExportError(
            f"Cannot convert the backbone to {precision}: {cause}. Leave --precision out."
        ) from error
    return model


def _tidy(model: ModelProto, exposed: ModelProto) -> None:
    del model.graph.value_info[:]
    replace(model.graph.output, exposed.graph.output)
    replace(model.opset_import, exposed.opset_import)
    replace(model.graph.initializer, sorted(model.graph.initializer, key=lambda each: each.name))
    prune(model.graph)
    strip_metadata(model)
