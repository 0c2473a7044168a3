#!/bin/bash
# Usage: try.sh [RESULTS]
# Runs "kind create cluster" with no container engine on the host and no outside registry, on a node of a lab of its
# own, and says where it stops. Given the absolute path of a folder in the checkout, it then runs upstream's
# [Conformance] specs, and leaves their reports there. Needs root, and bin/keelson.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=test/kind/tools.sh
. "$here/../tools.sh"
cd "$checkout"
make lab
bin/lab setup ${1:+suite}
"$here/assemble.sh"
lab=(bin/lab -name "kind-$$")
trap '"${lab[@]}" down' EXIT
"${lab[@]}" up none
"${lab[@]}" on 1 env FOCUS="${FOCUS:-}" SKIP="${SKIP:-}" JOBS="${JOBS:-}" bash "$here/inside.sh" "$kind" "$assembled" "$@"
