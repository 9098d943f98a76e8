"""The results of running a job and a plan."""

import errno
import re
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from robustcore.errors import TrainingError, UserError

# Messages of torch, cuBLAS, cuDNN and robustcore.training.memory.
_OUT_OF_MEMORY_PATTERN = re.compile(r"out of memory|ALLOC(ATION)?_FAILED|GB free")


@dataclass(frozen=True)
class Failure:
    message: str
    is_user_error: bool = False  # True if the message names an input that the user can correct.

    @classmethod
    def from_exception(cls, error: Exception, log_path: Path) -> "Failure":
        """Append the traceback to the job's log. A full disk is raised again, since it would fail every job."""
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise error
        with suppress(OSError), log_path.open("a", encoding="utf-8") as file:
            traceback.print_exception(error, file=file)
        is_expected = isinstance(error, UserError | TrainingError | OSError)
        message = str(error) if is_expected else f"{type(error).__name__}: {error}"
        return cls(message.partition("\n")[0], isinstance(error, UserError | OSError))

    @property
    def is_out_of_memory(self) -> bool:
        return bool(_OUT_OF_MEMORY_PATTERN.search(self.message))


# True if the job ran, False if another command had run it.
JobResult = bool | Failure


@dataclass
class Outcome:
    trained: int = 0
    failures: list[Failure] = field(default_factory=list)
    interrupted: bool = False

    @property
    def exit_status(self) -> int:
        if self.interrupted:
            return 130
        return 0 if not self.failures else 2 if all(failure.is_user_error for failure in self.failures) else 1


class Unfinished(Exception):
    """A run was interrupted, or some of its jobs failed. Repeating the call resumes it."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__("\n".join(failure.message for failure in outcome.failures))
        self.exit_status = outcome.exit_status
