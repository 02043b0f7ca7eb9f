"""The system's temporary folder, which holds a batch's rows while they are checked."""

import contextlib
import errno
import sqlite3
from collections.abc import Iterator

from shunter.tasks.errors import ConfigError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def needing_room() -> Iterator[None]:
    """Turn a failure to write temporary files into a message that names the remedy."""
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        if isinstance(error, OSError) and error.errno not in NO_ROOM and "No usable temporary" not in str(error):
            raise
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot write to the temporary folder ({cause}); free some space, or set TMPDIR.") from None
