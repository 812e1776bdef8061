"""The disk, as far as syncs go."""

import errno
import os
import stat
import threading


class Disk:
    """Stands before the real syncs, to count, hold or fail them."""

    def __init__(self, monkeypatch):
        self.synced = []
        self.reached, self.free = threading.Event(), threading.Event()
        self.free.set()
        self.fails = False
        for name in ("fsync", "fdatasync"):
            monkeypatch.setattr(os, name, self._before(getattr(os, name)))

    def _before(self, real):
        def sync(file):
            self.reached.set()
            assert self.free.wait(30)
            if self.fails:
                raise OSError(errno.EIO, "Input/output error")
            real(file)
            self.synced.append("folder" if stat.S_ISDIR(os.fstat(file).st_mode) else "file")

        return sync
