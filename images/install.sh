#!/bin/sh
# The one step of both Dockerfiles. layer.sh, written by stackproof, sets PYTHON, NCCL and uv's arguments.
set -eu
here=/opt/stackproof-build
cd $here
. ./layer.sh

find_the_images_python() {
  for name in python python3; do
    if $name -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))' 2> /dev/null; then
      python=$($name -c 'import sys; print(sys.executable)')
      return
    fi
  done
  echo "error: this image has no python or python3 with torch on root's PATH. Add the packages in a Dockerfile."
  exit 1
}

install_from_apt() {
  { apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" \
    > /dev/null; } || echo "Note: $* could not be installed."
  rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb /var/log/apt
}

# A stack that lacks any of these still runs, and its report says so.
make_an_environment() {
  ./uv venv --python-preference system --python "$PYTHON" /opt/stack
  # Without these NCCL cannot use InfiniBand or RoCE.
  [ -d /etc/libibverbs.d ] || install_from_apt rdma-core ibverbs-providers
  # torch.compile builds its kernels with these.
  command -v g++ > /dev/null || install_from_apt gcc g++
  headers=$($python -c 'import sysconfig; print(sysconfig.get_config_var("INCLUDEPY"))')
  [ -f "$headers/Python.h" ] || install_from_apt "lib${headers##*/}-dev"
}

list_packages() {
  "$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])'
  ./uv pip list --format=freeze --python "$python"
}

# The Docker SDK's builder has no secret mounts, and it records every build argument in the image's
# history except the predefined proxy ones. So index, proxy and login settings arrive in FTP_PROXY,
# as an encoded script, and the files that it writes go to a tmpfs, which is no part of the layer.
export HOME=/dev/shm/home
mkdir -p "$HOME"
cp requirements.txt constraints.txt "$HOME"
settings=$(printf %s "${FTP_PROXY:-}" | base64 -d)
unset FTP_PROXY
eval "$settings"
if [ -s ca.pem ]; then export SSL_CERT_FILE="$here/ca.pem"; fi
export UV_CACHE_DIR=/opt/uv-cache UV_PYTHON_INSTALL_DIR=/opt/python UV_NO_PROGRESS=1 UV_BREAK_SYSTEM_PACKAGES=1

if [ -z "$PYTHON" ]; then
  find_the_images_python
else
  python=/opt/stack/bin/python
  [ -x $python ] || make_an_environment
fi
list_packages > before.txt

if [ -n "$NCCL" ]; then
  "$python" swap_nccl.py "$NCCL" "$here/uv"
elif [ $# -gt 0 ]; then
  ./uv pip install --python "$python" "$@"
else
  # Otherwise the newest torchvision would bring its own torch.
  grep '^torch==' before.txt >> "$HOME/constraints.txt" || true
  # NGC images hold their packages together by a file of constraints.
  if [ -f "${PIP_CONSTRAINT:-}" ]; then cat "$PIP_CONSTRAINT" >> "$HOME/constraints.txt"; fi
  touch "$HOME/began"
  ./uv pip install --python "$python" -r "$HOME/requirements.txt" -c "$HOME/constraints.txt"
  # This record of where a package came from may hold a login.
  find "$("$python" -c 'import sys; print(sys.prefix)')" -name direct_url.json -cnewer "$HOME/began" -delete
fi
list_packages > after.txt
rm -rf "$UV_CACHE_DIR"

# Compiles the modules that ranks import. A stack that cannot import them is reported when it starts.
if [ -n "$PYTHON" ]; then "$python" -W ignore warm.py || true; fi
