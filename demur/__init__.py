"""Uncertainty for a trained image classifier, without retraining it.

    import demur

    answer = demur.load("mnist").predict("seven.png")
    print(answer.label, answer.confidence, answer.defer)

`load` answers images, `create_app` serves them, and `fit` writes a bundle for both. The names in
`__all__` stay compatible. Each is imported when it is first used.
"""

from importlib.metadata import version as _version
from typing import TYPE_CHECKING

from demur._importing import import_part as _import_part

__version__ = _version("demur")
__all__ = [
    "Answer",
    "BackboneError",
    "BundleError",
    "DataError",
    "DemurError",
    "DeviceError",
    "ExportError",
    "ImageLike",
    "InferenceError",
    "InputError",
    "Model",
    "PromiseError",
    "SettingError",
    "create_app",
    "fit",
    "load",
]

if TYPE_CHECKING:
    from demur._fitting import fit
    from demur._predicting import Model, load
    from demur._serving import create_app
    from service.core.answers import Answer
    from service.core.errors import (
        BundleError,
        DemurError,
        DeviceError,
        InferenceError,
        InputError,
        PromiseError,
        SettingError,
    )
    from service.core.inputs import ImageLike
    from training.errors import BackboneError, DataError, ExportError
else:
    _HOMES = {
        "fit": "demur._fitting",
        "Model": "demur._predicting",
        "load": "demur._predicting",
        "create_app": "demur._serving",
        "Answer": "service.core.answers",
        "ImageLike": "service.core.inputs",
        "BackboneError": "training.errors",
        "DataError": "training.errors",
        "ExportError": "training.errors",
    }

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'demur' has no attribute {name!r}")
        globals()[name] = getattr(_import_part(_HOMES.get(name, "service.core.errors")), name)
        return globals()[name]

    def __dir__():
        return [*__all__, "__version__"]
