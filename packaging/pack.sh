#!/bin/sh
# Usage: pack.sh BINARY ARCH FOLDER FORMAT...
# Writes the packages keelson and keelson-kubelet, as deb or rpm, around a binary that is already built.
set -eu
[ $# -ge 4 ] || { echo "usage: $0 BINARY ARCH FOLDER FORMAT..." >&2; exit 2; }
mkdir -p "$3"
BINARY=$(realpath -e "$1") ARCH=$2 out=$(realpath "$3")
shift 3
cd "$(dirname "$0")/.."
VERSION=$(sed -n 's/^const Keelson = "\(.*\)"$/\1/p' internal/version/version.go)
export BINARY ARCH VERSION="${VERSION:?internal/version names no release}"

nfpm_version=2.45.2
tools=${LAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/keelson-lab}/nfpm-$nfpm_version/bin
[ -x "$tools/nfpm" ] || GOBIN=$tools CGO_ENABLED=0 go install "github.com/goreleaser/nfpm/v2/cmd/nfpm@v$nfpm_version"

for format; do
	for config in packaging/nfpm.yaml packaging/nfpm-kubelet.yaml; do
		"$tools/nfpm" package --config "$config" --packager "$format" --target "$out"
	done
done
