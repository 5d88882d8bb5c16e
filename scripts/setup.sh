# shellcheck shell=bash
# The other scripts source this file. Its functions install what is missing, and nothing else.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
TOOLS=$PWD/.tools
PATH=$TOOLS/bin:$PATH:$TOOLS/conda/bin:$HOME/.cargo/bin

fail() {
    echo "error: $*" >&2
    exit 1
}

apt_get() {
    command -v apt-get >/dev/null || fail "this system has no apt-get; install by hand: $*"
    local sudo=()
    [ "$(id -u)" = 0 ] || sudo=(sudo)
    if [ -z "${apt_updated:-}" ]; then
        "${sudo[@]}" apt-get update -qq
        apt_updated=1
    fi
    if [ "$1" = download ]; then
        apt-get -qq "$@"
    else
        "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -y --no-install-recommends "$@"
    fi
}

# need COMMAND PACKAGE...: installs the Debian packages unless the command exists.
need() {
    command -v "$1" >/dev/null || apt_get install "${@:2}"
}

# need_server COMMAND PACKAGE: unpacks only the program, since installing would start a service.
need_server() {
    command -v "$1" >/dev/null && return
    local folder
    folder=$(mktemp -d)
    pushd "$folder" >/dev/null
    apt_get download "$2"
    dpkg -x ./*.deb .
    install -D "usr/bin/$1" "$TOOLS/bin/$1"
    popd >/dev/null
    rm -r "$folder"
}

# need_conda COMMAND PACKAGE...: installs a program that Debian lacks from conda-forge.
need_conda() {
    command -v "$1" >/dev/null && return
    command -v micromamba >/dev/null || fail "$1 is missing; install it, or micromamba"
    local verb=create
    [ ! -d "$TOOLS/conda" ] || verb=install
    micromamba "$verb" --quiet --yes --prefix "$TOOLS/conda" --channel conda-forge "${@:2}"
}

need_etcd() {
    need_server etcd etcd-server
    if etcd --version | grep -q '^etcd Version: \(2\|3\.[0-3]\)\.'; then
        fail "$(command -v etcd) is older than 3.4; put a newer one on the PATH"
    fi
}

need_build_tools() {
    need cc build-essential
    need c++ build-essential
    need curl curl ca-certificates
    if ! command -v cargo >/dev/null; then
        curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path
    fi
    need protoc protobuf-compiler
    local includes
    includes=$(dirname "$(command -v protoc)")/../include
    [ -f "$includes/google/protobuf/descriptor.proto" ] || apt_get install libprotobuf-dev
}

# need_venv NAME REQUIREMENTS [DATA]: puts a Python that has the requirements first on the path.
# The packages that DATA lists are installed without their dependencies.
need_venv() {
    local venv=$TOOLS/$1
    need python3 python3
    python3 -c 'import ensurepip' 2>/dev/null || apt_get install python3-venv
    if ! cat "${@:2}" | cmp -s - "$venv/requirements.txt"; then
        python3 -m venv --clear "$venv"
        "$venv/bin/pip" install -q -r "$2"
        [ $# -lt 3 ] || "$venv/bin/pip" install -q --no-deps -r "$3"
        cat "${@:2}" >"$venv/requirements.txt"
    fi
    PATH=$venv/bin:$PATH
}

need_python() {
    need_venv python tests/requirements.txt tests/requirements-data.txt
}

# Installs only the packages that tests/test_smoke.py imports, at the full suite's versions.
need_smoke_python() {
    mkdir -p "$TOOLS"
    grep -E '^(openai|prometheus-client|pytest)==' tests/requirements.txt >"$TOOLS/smoke.txt"
    need_venv smoke "$TOOLS/smoke.txt"
}
