"""Runs in the guest of tests/rigs/nfs.sh, where `here` and `there` are two machines' mounts."""

import time
from pathlib import Path

from weightline.store.storage import Storage

here, there = Storage("/mnt/a/store"), Storage("/mnt/b/store")


def sees(name, look, change):
    before = look()
    time.sleep(0.03)  # So that the folder's time of change differs.
    change()
    print(f"{name}: {'seen' if look() != before else 'missed'}")


def writing(path, data=b"x"):
    return lambda: there.write(path, data)


there.write("events/0", b"x")
sees("a plain look", Path("/mnt/a/store/events/plain").exists, writing("events/plain"))
sees("a new chunk", lambda: here.read("events/1"), writing("events/1"))
sees("its size", lambda: here.size("events/2"), writing("events/2"))
sees("new folders", lambda: here.read("board/a/b"), writing("board/a/b"))
sees("a first lease", lambda: here.children("leases"), writing("leases/1"))
sees("a renewed lease", lambda: here.read("leases/1"), writing("leases/1", b"renewed"))
sees("a deletion", lambda: here.size("events/0"), lambda: there.delete("events/0"))
here.read("leases/2")
first, second = there.create("leases/2", b"there"), here.create("leases/2", b"here")
print(f"taken by: {first}, {second}")
sees("a checkpoint", lambda: here.walk("checkpoints"), writing("checkpoints/1/marker"))
