#!/bin/sh
# Usage: dist.sh ARCH...
# Replaces dist/ with a static binary and packages for each architecture, and their checksums.
set -eu
[ $# -ge 1 ] || { echo "usage: $0 ARCH..." >&2; exit 2; }
cd "$(dirname "$0")/.."
# The packages' times are the commit's, where there is one.
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
export SOURCE_DATE_EPOCH
rm -rf dist
for arch; do
	CGO_ENABLED=0 GOOS=linux GOARCH=$arch go build -tags=grpcnotrace -trimpath -ldflags='-s -w' -o "dist/keelson-linux-$arch" ./cmd/keelson
	packaging/pack.sh "dist/keelson-linux-$arch" "$arch" dist deb rpm
done
cd dist
sha256sum keelson* >SHA256SUMS
