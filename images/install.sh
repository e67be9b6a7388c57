#!/bin/sh
# The Dockerfile's one step. layer.sh, written by stackproof, sets PYTHON and uv's arguments.
set -eu
here=/opt/stackproof-build

# The Docker SDK's builder has no secret mounts, and it records every build argument in the image's
# history except the predefined proxy ones. So index, proxy and login settings arrive in FTP_PROXY,
# as an encoded script, and the files that it writes go to a tmpfs, which is no part of the layer.
export HOME=/dev/shm/home
mkdir -p "$HOME"
settings=$(printf %s "${FTP_PROXY:-}" | base64 -d)
unset FTP_PROXY
eval "$settings"
if [ -s "$here/ca.pem" ]; then export SSL_CERT_FILE="$here/ca.pem"; fi

# Without these NCCL cannot use InfiniBand or RoCE. A stack that lacks them still runs, and its report says so.
if [ ! -d /opt/stack ] && [ ! -d /etc/libibverbs.d ]; then
  { apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    rdma-core ibverbs-providers > /dev/null; } || echo "rdma-core could not be installed"
  rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb /var/log/apt
fi

export UV_CACHE_DIR=/opt/uv-cache UV_PYTHON_INSTALL_DIR=/opt/python UV_NO_PROGRESS=1
. "$here/layer.sh"
[ -x /opt/stack/bin/python ] || "$here/uv" venv --python-preference system --python "$PYTHON" /opt/stack
"$here/uv" pip install --python /opt/stack "$@"
listing=/opt/stack/stackproof-packages.txt
/opt/stack/bin/python -c 'import sys; print("%d.%d" % sys.version_info[:2])' > $listing
"$here/uv" pip list --format=freeze --python /opt/stack >> $listing
rm -rf "$UV_CACHE_DIR"

# Compiles the modules that ranks import. A stack that cannot import them is reported when it starts.
/opt/stack/bin/python -W ignore "$here/warm.py" || true
