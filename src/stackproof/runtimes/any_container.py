"""What holds for a container under any engine."""

from stackproof.stacks.spec import Stack

INFINIBAND = "/dev/infiniband"
# The size of an image is not known before it is pulled; these are on the high side.
NGC_BYTES = 30e9
IMAGE_BYTES = 15e9
PULL_BYTES_PER_S = 60e6
# Passed as the command, so the image's own entrypoint runs first and sets up what it sets up.
FIND_PYTHON = """
for python in python python3; do
  if $python -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))' 2>/dev/null; then
    exec $python "$@"
  fi
done
echo "this image has no python or python3 with torch on its PATH"
exit 1
"""


def likely_bytes(image: Stack) -> float:
    return NGC_BYTES if image.ref.startswith("nvcr.io/") else IMAGE_BYTES
