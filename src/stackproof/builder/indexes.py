"""The user's index, proxy and CA settings, from pip's and uv's own places, in the form that uv takes."""

import base64
import configparser
import functools
import os
import re
import shlex
import ssl
import subprocess
import sys
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import platformdirs
import requests
import uv

from stackproof.builder.layer import Layer
from stackproof.errors import UsageError
from stackproof.stacks import catalog
from stackproof.system import debug
from stackproof.system.children import NOTE, failure
from stackproof.system.redact import masked_name

INDEX_LIMIT_S = 5
_PIP_TO_UV = {"index-url": "UV_DEFAULT_INDEX", "extra-index-url": "UV_INDEX", "trusted-host": "UV_INSECURE_HOST"}
_UV_INDEX_VARIABLES = {"UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_EXTRA_INDEX_URL"}
_UV_INDEX_KEYS = ("index", "index-url", "extra-index-url", "no-index")  # in uv.toml, at the top or under [pip]
_FORWARDED = re.compile(
    r"UV_(DEFAULT_INDEX|INDEX(_.*)?|EXTRA_INDEX_URL|INSECURE_HOST|HTTP_.*|PYTHON_INSTALL_MIRROR|EXCLUDE_NEWER)"
    r"|(?i:(https?|all|no)_proxy)"
)
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)


def _config_home() -> Path:
    return platformdirs.user_config_path()


def _pip_settings() -> dict[str, str]:
    parser = configparser.RawConfigParser(strict=False)
    files = ["/etc/xdg/pip/pip.conf", "/etc/pip.conf", Path.home() / ".pip/pip.conf", _config_home() / "pip/pip.conf"]
    files.append(Path(sys.prefix, "pip.conf"))
    chosen = os.environ.get("PIP_CONFIG_FILE", "")
    try:
        parser.read([] if chosen == os.devnull else [*map(str, files), chosen])
    except (configparser.Error, UnicodeError) as error:
        raise UsageError(
            f"pip's configuration cannot be read ({type(error).__name__}). Check `pip config list`."
        ) from None
    pairs = []
    for section in ("global", "install"):
        if section in parser:
            pairs += parser.items(section)
    pairs += [(name.removeprefix("PIP_"), value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): " ".join(value.split()) for name, value in pairs if value.strip()}


def _uv_config() -> Path | None:
    places = (os.environ.get("UV_CONFIG_FILE", ""), _config_home() / "uv/uv.toml", "/etc/uv/uv.toml")
    for place in places:
        if os.path.isfile(place):
            return Path(place)
    return None


def _ca_bundle() -> str | None:
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        if os.environ.get(name):
            return os.environ[name]
    return ssl.get_default_verify_paths().cafile


def _uv_has_an_index() -> bool:
    """Tell whether uv's variables or uv.toml say where packages come from."""
    if os.environ.keys() & _UV_INDEX_VARIABLES:
        return True
    path = _uv_config()
    if not path:
        return False
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        # Only the kind of error is shown, since the file may hold a login.
        raise UsageError(
            f"{path} cannot be read ({type(error).__name__}), so it is not known whether pip's index applies. "
            "Correct the file, or set UV_DEFAULT_INDEX."
        ) from None
    tables = [table for table in (settings, settings.get("pip")) if isinstance(table, dict)]
    return any(table.get(key) for table in tables for key in _UV_INDEX_KEYS)


def environment() -> dict[str, str]:
    """Return the environment for uv on this host. uv's own settings win over pip's."""
    env = dict(os.environ)
    pip = _pip_settings()
    pip_indexes = {variable: pip[key] for key, variable in _PIP_TO_UV.items() if key in pip}
    if pip_indexes and not _uv_has_an_index():
        env = pip_indexes | env
        if "extra-index-url" in pip:
            env.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")  # pip's way: look in every index
    if "proxy" in pip:
        env = {"HTTP_PROXY": pip["proxy"], "HTTPS_PROXY": pip["proxy"]} | env
    if "client-cert" in pip:
        env.setdefault("SSL_CLIENT_CERT", pip["client-cert"])
    if bundle := pip.get("cert") or _ca_bundle():
        env["SSL_CERT_FILE"] = bundle
    for name in ("VIRTUAL_ENV", "UV_PYTHON", "UV_TORCH_BACKEND"):  # these describe our own environment
        env.pop(name, None)
    return env


@functools.cache
def _answers(url: str, proxy: str | None) -> bool:
    """Tell whether an index answers at all. A refusal or a bad certificate counts, since uv reports those well."""
    try:
        requests.head(url, timeout=INDEX_LIMIT_S, proxies={"http": proxy, "https": proxy} if proxy else None)
    except requests.exceptions.SSLError:
        return True
    except requests.RequestException:
        return False
    return True


def _without_dead_indexes(env: dict[str, str], log: Callable[[str], None]) -> dict[str, str]:
    """Drop pip's extra indexes that do not answer. pip only warns of those, so people keep them, but uv stops."""
    pip = _pip_settings()
    if env.get("UV_INDEX", "") != pip.get("extra-index-url"):
        return env
    urls = env["UV_INDEX"].split()
    dead = [url for url in urls if url.startswith("http") and not _answers(url, pip.get("proxy"))]
    for url in dead:
        log(f"{NOTE}pip's extra index {masked_name(url)} does not answer, so it is left out.")
    alive = " ".join(url for url in urls if url not in dead)
    if alive:
        return env | {"UV_INDEX": alive}
    return {name: value for name, value in env.items() if name != "UV_INDEX"}


def _as_pip_would(env: dict[str, str], options: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Let the options in a requirements file count as they do for pip."""
    if options.keys() & {"-i", "--index-url"}:
        env = {name: value for name, value in env.items() if name not in ("UV_DEFAULT_INDEX", "UV_INDEX_URL")}
    if "--extra-index-url" in options:
        env = {"UV_INDEX_STRATEGY": "unsafe-best-match"} | env
    if "--trusted-host" in options:
        hosts = [*env.get("UV_INSECURE_HOST", "").split(), *options["--trusted-host"]]
        env = env | {"UV_INSECURE_HOST": " ".join(hosts)}
    return env


@functools.cache
def _is_a_backend(index: str) -> bool:
    """Tell whether uv has this index as a torch backend. uv knows no CUDA that is newer than itself."""
    return index in re.findall(r"\w+", run_uv("pip", "install", "--help", env=dict(os.environ)).stdout)


def for_layer(layer: Layer, torch_index: str | None, log: Callable[[str], None] = debug.log.debug) -> dict[str, str]:
    """Return the variables that point uv at this layer's indexes."""
    env = _without_dead_indexes(environment(), log)
    if layer.requirements:
        env = _as_pip_would(env, layer.requirements.options)
    if layer.index == catalog.PYPI:
        return env
    if not torch_index and _is_a_backend(layer.index):
        return env | {"UV_TORCH_BACKEND": layer.index}
    address = f"{(torch_index or catalog.catalog().torch_index).rstrip('/')}/{layer.index}"
    # That index also has a few releases of common packages, so the others are asked for what it lacks.
    return env | {"UV_INDEX": f"{address} {env.get('UV_INDEX', '')}".strip(), "UV_INDEX_STRATEGY": "unsafe-first-match"}


def certificates(env: dict[str, str]) -> str:
    """Return the trusted certificates alone, since a bundle may also hold a private key."""
    path = env.get("SSL_CERT_FILE", "")
    text = Path(path).read_text(errors="replace") if os.path.isfile(path) else ""
    return "".join(certificate + "\n" for certificate in _CERTIFICATE.findall(text))


def build_settings(env: dict[str, str], private: Mapping[str, Sequence[str]]) -> str:
    """Return the encoded script from which images/install.sh gets these settings and private requirements."""
    names = [name for name in env if _FORWARDED.fullmatch(name) or name == "UV_TORCH_BACKEND"]
    lines = [f"export {name}={shlex.quote(env[name])}" for name in names if name.isidentifier()]
    files = {
        "NETRC": env.get("NETRC") or Path.home() / ".netrc",
        "UV_CONFIG_FILE": _uv_config(),
        "SSL_CLIENT_CERT": env.get("SSL_CLIENT_CERT"),
    }
    for name, path in files.items():
        if path and os.path.isfile(path):
            content = shlex.quote(Path(path).read_text(errors="replace"))
            lines.append(f'export {name}="$HOME/{name}.toml"; printf %s {content} > "${name}"')
    for name, requirements in private.items():
        lines += [f'printf "%s\\n" {shlex.quote(line)} >> "$HOME/{name}"' for line in requirements]
    return base64.b64encode("\n".join(lines).encode()).decode()


def run_uv(*arguments: str, env: dict[str, str], stdin: str = "") -> subprocess.CompletedProcess[str]:
    # From the root folder, so that no project's own uv settings apply.
    command = [uv.find_uv_bin(), *arguments]
    debug.command(command)
    return subprocess.run(command, input=stdin, env=env, capture_output=True, text=True, cwd="/")


def _is_missing(requirement: str, env: dict[str, str]) -> bool:
    done = run_uv(
        "pip", "compile", "--no-deps", "--universal", "--python", sys.executable, "-", env=env, stdin=requirement
    )
    reason = failure(done.stderr.splitlines())
    return done.returncode != 0 and "there is no version of" in reason


def refuse_unpublished(build: catalog.Resolved, torch_index: str | None) -> None:
    """Ask the index about versions that the catalog does not know, before anything is built."""
    if not build.known and _is_missing(f"torch=={build.torch}", for_layer(Layer("", (), build.index), torch_index)):
        near = catalog.nearest(build.torch, catalog.torch_versions())
        raise UsageError(f"The package index has no torch {build.torch}. The nearest known releases are {near}.")
    if build.swap and not build.swap_known:
        refuse_unpublished_nccl(build.swap, build.cuda)


def refuse_unpublished_nccl(nccl: str, cuda: str | None) -> None:
    majors = [cuda.partition(".")[0]] if cuda else catalog.catalog().nccl
    if all(_is_missing(f"nvidia-nccl-cu{major}=={nccl}", for_layer(Layer(""), None)) for major in majors):
        near = catalog.nearest(nccl, catalog.nccl_versions())
        raise UsageError(f"The package index has no NCCL {nccl}. The nearest known releases are {near}.")
