"""Uncertainty for a trained image classifier, without retraining it.

    import demur

    answer = demur.load("mnist").predict("seven.png")
    print(answer.label, answer.confidence, answer.defer)

`load` answers images, `create_app` serves them, and `fit` writes a bundle for both. The names in
`__all__` stay compatible. Each is imported when it is first used.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"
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
    from demur.errors import (
        BackboneError,
        BundleError,
        DataError,
        DemurError,
        DeviceError,
        ExportError,
        InferenceError,
        InputError,
        PromiseError,
        SettingError,
    )
    from demur.images.decoding import ImageLike
    from demur.inference.answers import Answer
    from demur.model import Model, create_app, fit, load
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'demur' has no attribute {name!r}")
        home = "errors" if name.endswith("Error") else "model"
        globals()[name] = getattr(_import_module(f"demur.{home}"), name)
        return globals()[name]

    def __dir__():
        return [*__all__, "__version__"]
