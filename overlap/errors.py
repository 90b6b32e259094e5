"""Everything that the library raises, apart from ValueError and TypeError for bad arguments."""


class OverlapError(RuntimeError):
    """Base class of the library's errors."""


class UnsupportedError(OverlapError):
    """The backend that was asked for cannot run this call here."""


class LibraryError(OverlapError):
    """A CUDA library is missing, too old, or reported a failure."""


class WorkspaceError(OverlapError):
    """The group's workspace could not grow. The group is still usable."""


class PeerError(OverlapError):
    """A rank was late, gone, or made another call. The group refuses work until it is closed."""
