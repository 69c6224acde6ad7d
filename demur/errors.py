"""What can go wrong, in words meant for the user."""

from typing import Literal

InputProblem = Literal[
    "malformed_request",
    "missing_image",
    "upload_timeout",
    "body_too_large",
    "json_too_complex",
    "too_many_images",
    "too_many_pixels",
    "unsupported_image",
    "damaged_image",
    "unreadable_file",
]
ShedReason = Literal["wait", "memory", "deadline", "fault"]


class DemurError(Exception):
    """A failure whose message says what was wrong and what to do. It needs no traceback."""


class BundleError(DemurError):
    """A bundle cannot be read or written."""


class DeviceError(DemurError):
    """The device that was asked for cannot run the model."""


class SettingError(DemurError, ValueError):
    """A value given in a Python call is out of range, or contradicts another."""


class PromiseError(DemurError):
    """A rate that the user asked for cannot be certified."""


class InferenceError(DemurError):
    """The model failed on an image that was decoded well."""

    code = "inference_failed"


class InputError(DemurError):
    """An image, or the request that carries it, is unusable. Clients rely on `code`."""

    def __init__(self, code: InputProblem, message: str) -> None:
        super().__init__(message)
        self.code = code

    def __reduce__(self) -> tuple[type["InputError"], tuple[InputProblem, str]]:
        """So that it can come back from a pool of processes."""
        return type(self), (self.code, str(self))


class NormalisedError(InputError):
    """An array holds a network's input, and not an image's pixels."""


class LinkLoopError(InputError):
    """A search of folders keeps coming back to one."""


class UnavailableError(DemurError):
    """The request may be good, but the service cannot answer it now."""

    def __init__(self, reason: ShedReason, message: str, retry_after: float = 1) -> None:
        super().__init__(message)
        self.reason = reason
        self.retry_after = retry_after


class StoreError(DemurError):
    """The label store cannot be read or written now."""


class ConflictError(DemurError):
    """Somebody else has changed what a request would replace."""


class RecordError(DemurError):
    """The record of decisions cannot be read or written."""


class DataError(DemurError):
    """The images or their labels are unusable."""


class BackboneError(DemurError):
    """The classifier cannot be loaded, or does not fit the data."""


class ExportError(DemurError):
    """An exported graph does not compute what torch computes."""
