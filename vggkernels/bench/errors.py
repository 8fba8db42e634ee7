"""The one exception that the commands report without a traceback."""


class StudyError(Exception):
    """A request that cannot be met. The message is one line that names the cause."""
