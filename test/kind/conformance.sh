#!/bin/bash
# Runs upstream's [Conformance] specs on a kind cluster of three Keelson nodes, and removes the cluster.
# Needs bin/keelson. ENGINE is docker, podman or lab. FOCUS and SKIP narrow the specs; JOBS run at a time.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
answers() { "$1" info >/dev/null 2>&1 && echo "$1"; }
engine=${ENGINE:-$(answers docker || answers podman || echo lab)}
case $engine in
docker | podman) "$engine" info >/dev/null ;;
lab) ;;
*) echo "ENGINE=$engine: want docker, podman or lab" >&2 && exit 2 ;;
esac
echo "Using ENGINE=$engine"
# shellcheck source=test/kind/tools.sh
. "$here/tools.sh"
# shellcheck source=test/kind/specs.sh
. "$here/specs.sh"
cd "$checkout"
results=$checkout/bin/kind-results
rm -rf "$results" && mkdir -p "$results"
[ "$engine" != lab ] || exec "$here/local/try.sh" "$results"

name=keelson-$$
image=localhost/keelson-node:latest
export KIND_EXPERIMENTAL_PROVIDER=$engine
"$engine" build --file test/kind/Dockerfile --tag $image .
private=$(mktemp -d)
export KUBECONFIG=$private/outside
finish() {
	"$kind" export logs --name "$name" "$results/logs" || true
	"$kind" delete cluster --name "$name"
	rm -r "$private"
}
trap finish EXIT
"$kind" create cluster --name "$name" --config test/kind/cluster.yaml --image $image --retain --wait 5m
"$kind" get kubeconfig --name "$name" --internal >"$private/inside"
node=("$engine" exec "$name-control-plane")
require_keelson "${node[@]}" kubectl

# The reports must belong to the caller, who under podman is the container's root.
user=0
[ "$engine" = podman ] || user=$(id -u):$(id -g)
"$engine" run --rm --network kind --user "$user" --env HOME=/tmp --workdir /tmp \
	--volume "$private/inside:/kubeconfig:ro,z" --volume "$results:/results:z" \
	--entrypoint /usr/local/bin/ginkgo "registry.k8s.io/conformance:$("${node[@]}" cat /kind/version)" \
	"${ginkgo_flags[@]}" /usr/local/bin/e2e.test -- "${e2e_flags[@]}" --kubeconfig=/kubeconfig --report-dir=/results
