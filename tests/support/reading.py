from trl.fork.common.findings import Findings
from trl.fork.common.origins import ORIGIN
from trl.fork.data.dataset import without
from trl.fork.data.layouts.reader import Reader
from trl.fork.data.task import Task


def read(dataset, task, columns=None):
    """The rows in trl's own format."""
    return without(Reader(Task(task), columns)(dataset, Findings()).dataset, ORIGIN)
