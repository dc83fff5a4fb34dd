"""The one way in which a build fails."""


class Unavailable(RuntimeError):
    """The extension or a variant cannot be had. The message gives the cause and the cure."""
