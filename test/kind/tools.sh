# Sourced by the scripts beside it. Sets checkout, cache, kind and what local/ needs, and installs kind.
# shellcheck shell=bash disable=SC2034
kind_version=0.33.0
checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
cache=${LAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/keelson-lab}
kind=$cache/kind-$kind_version/bin/kind
version=${KUBERNETES_VERSION:-1.34.3}
assembled=$cache/kind-$kind_version/node-$version
[ -x "$kind" ] || GOBIN=${kind%/*} CGO_ENABLED=0 go install "sigs.k8s.io/kind@v$kind_version"
