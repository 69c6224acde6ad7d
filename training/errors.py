"""What can go wrong in a fit, in words meant for the user."""

from service.core.errors import DemurError


class DataError(DemurError):
    """The images or their labels are unusable."""


class BackboneError(DemurError):
    """The classifier cannot be loaded, or does not fit the data."""


class ExportError(DemurError):
    """An exported graph does not compute what torch computes."""
