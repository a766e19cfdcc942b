"""Orders faults in the workers of a real deployment, which has no hooks of its own for that."""

import contextlib
import os
from pathlib import Path


class Injector:
    def __init__(self, folder):
        self._folder = Path(folder)
        paths = (str(Path(__file__).with_name("faults")), os.environ.get("PYTHONPATH"))
        self.env = {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "FAULT_ORDERS": str(folder),
        }

    @contextlib.contextmanager
    def order(self, name, value=1, pid=None):
        """`hang`, `hold`, `delay_s`, `fitting_tokens`, `poison_token` or `broken_ucx`, for one rank
        or for all.

        Under `hold`, a step waits if all its answers are `value` tokens in, and nothing is a stall.
        """
        path = self._folder / (name if pid is None else f"{name}-{pid}")
        draft = self._folder / "draft"
        draft.write_text(str(value))
        draft.rename(path)
        try:
            yield
        finally:
            path.unlink()
