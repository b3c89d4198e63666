"""`make docs`."""

import sys

from manual.site import build
from support import ROOT

if code := build(ROOT, ROOT / "site"):
    sys.exit(code)
print("The manual is in site/index.html.")
