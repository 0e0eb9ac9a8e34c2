"""The series tool. It needs the standard library, git and pip, and nothing else."""


class SeriesError(Exception):
    """A problem that the user can act on. It is printed as it is, without a traceback."""
