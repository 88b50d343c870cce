"""The errors that a user can act on. Each message says what is wrong, and how to fix it."""


class MvsError(Exception):
    """An input, an option or the machine prevents the job."""


class SlideError(MvsError):
    """An image is unreadable or damaged, or its pixel size is unusable."""


class ModelError(MvsError):
    """A model or checkpoint is unreadable, or computes something other than it should."""


class BackendError(MvsError):
    """An inference back end is absent, or does not reproduce the model's reference."""
