#!/bin/bash
# Tries "kind create cluster" with no Docker and no registry, on a node of a lab of its own,
# and says where it stops. Needs root, and "make setup build".
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
"$here/assemble.sh"
# shellcheck source=test/kind/tools.sh
. "$here/../tools.sh"
cd "$checkout"
lab=(bin/lab -name "kind-$$")
trap '"${lab[@]}" down' EXIT
"${lab[@]}" up none
"${lab[@]}" on 1 bash "$here/inside.sh" "$kind" "$cache/kind-node-${KUBERNETES_VERSION:-1.34.3}"
