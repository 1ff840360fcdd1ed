"""The secret that keeps other users out of a job's TCP store.

torch reads it from the environment whenever it opens a store, so the program's own calls of
torch.distributed reach the job's store too. A torch that has no TLS for stores ignores it.
"""

import contextlib
import hashlib
import os
import secrets
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .._base.errors import ConfigError

KEY = "TORCH_TCPSTORE_TLS_PSK"
KEY_FILE = "TORCH_TCPSTORE_TLS_PSK_FILE"
_SETTINGS = (KEY, KEY_FILE, *(f"TORCH_TCPSTORE_TLS_{name}" for name in ("CERT", "KEY", "CA")))
# The digest of a key that a launcher has made, which tells it from one that the user has set.
_LAUNCHERS_KEY = "COMMBACKEND_LAUNCHERS_KEY"


def is_configured() -> bool:
    """An empty variable counts: it is how a user asks for no secret."""
    return any(name in os.environ for name in _SETTINGS)


def use_new_secret() -> None:
    """For a launcher that starts all of a job's ranks, which inherit the secret from it."""
    if not is_configured():
        os.environ[KEY] = secrets.token_hex(32)
        os.environ[_LAUNCHERS_KEY] = _digest(os.environ[KEY])


def use_users_secret() -> None:
    """For processes on one host that share no launcher, but only their user's files."""
    if is_configured():
        return
    path = private_folder() / "store.key"
    if not path.exists():
        # Written in full before it gets its name, since several ranks can be here at once.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            draft.write(secrets.token_hex(32))
            draft.flush()
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    os.environ[KEY_FILE] = str(path)


def forget_users_secret() -> None:
    os.environ.pop(KEY_FILE, None)


@contextlib.contextmanager
def shared_between_jobs(on_loopback: bool) -> Iterator[None]:
    """A store that is opened within it gets a secret that another job can have too."""
    saved = {name: os.environ[name] for name in _SETTINGS if name in os.environ}
    is_launchers = KEY in saved and os.environ.get(_LAUNCHERS_KEY) == _digest(saved[KEY])
    is_this_hosts = KEY_FILE in saved and saved[KEY_FILE] == str(private_folder() / "store.key")
    if (is_launchers or is_this_hosts) and not on_loopback:
        raise ConfigError(
            f"no job on another host can know this job's secret; set {KEY} to the same value for "
            "both jobs, before they start"
        )
    try:
        if is_launchers:
            del os.environ[KEY]
        if on_loopback:
            use_users_secret()
        yield
    finally:
        if KEY_FILE not in saved:
            forget_users_secret()
        os.environ.update(saved)


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def private_folder() -> Path:
    """A temporary folder that only this user can enter."""
    folder = Path(tempfile.gettempdir(), f"commbackend-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or stat.S_IMODE(status.st_mode) & 0o777 != 0o700:
        raise ConfigError(f"{folder} is not private to this user; remove it, or set TMPDIR")
    return folder
