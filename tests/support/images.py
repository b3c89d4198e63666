"""The images of k8s/Dockerfile, built from this checkout by tests/rigs/images.sh."""

import functools
import shlex

from support.rigs import Rig


def images_rig(*arguments):
    return Rig("images", state="")(*arguments)


@functools.cache
def built_images():
    """The variables that name the images and their storage."""
    images_rig("install")
    return dict(shlex.split(line)[1].split("=", 1) for line in images_rig("env").splitlines())
