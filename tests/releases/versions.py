"""The releases that stackproof is calibrated on."""

from packaging.version import Version

from stackproof.stacks import catalog

FIRST = Version("2.1")
FIRST_ON_PRETEND_GPUS = Version("2.4")


def last_patches():
    by_minor = {Version(each).release[:2]: each for each in sorted(catalog.torch_versions(), key=Version)}
    return [each for each in by_minor.values() if Version(each) >= FIRST]


def devices(version):
    return ["cpu", "cuda"] if Version(version) >= FIRST_ON_PRETEND_GPUS else ["cpu"]
