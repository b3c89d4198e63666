"""A folder that behaves as Linux's NFS client does (`fs/nfs/dir.c`).

A name that was missing stays missing until its folder is opened. `server` is the same folder as
another machine writes it.
"""

import builtins
import errno
import io
import os
from pathlib import Path


class Nfs:
    def __init__(self, folder, monkeypatch):
        self.server, self.mount = folder / "server", folder / "mount"
        self.server.mkdir()
        self.mount.symlink_to(self.server)
        self.faults, self.listings = [], 0
        """Each look at a file takes one errno from `faults`."""
        self._missing = set()
        for name in ("open", "stat", "listdir", "scandir", "unlink", "mkdir"):
            monkeypatch.setattr(os, name, self._through_cache(getattr(os, name), name))
        for module in (io, builtins):
            monkeypatch.setattr(module, "open", self._through_cache(module.open, "open"))

    def _through_cache(self, call, name):
        def cached(path=".", *arguments, **keywords):
            if isinstance(path, int) or not str(path).startswith(f"{self.mount}"):
                return call(path, *arguments, **keywords)
            place = Path(path)
            if self.faults and not os.access(f"{path}/", os.F_OK):
                code = self.faults.pop()
                raise OSError(code, os.strerror(code), str(path))
            if name != "mkdir" and self._missing & {place, *place.parents}:
                raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(path))
            try:
                result = call(path, *arguments, **keywords)
            except FileNotFoundError:
                gone = [each for each in (place, *place.parents) if not os.access(each, os.F_OK)]
                self._missing.update(gone[-1:])
                raise
            self.listings += name in ("listdir", "scandir")
            if name != "stat":
                self._missing -= {each for each in self._missing if place in (each, each.parent)}
            return result

        return cached
