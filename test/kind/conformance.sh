#!/bin/bash
# Runs upstream's [Conformance] specs on a kind cluster of Keelson nodes, and removes the cluster.
# Needs Docker and bin/keelson. FOCUS and SKIP narrow the specs; JOBS run at a time.
set -euo pipefail
# shellcheck source=test/kind/tools.sh
. "$(dirname "$0")/tools.sh"
cd "$checkout"
name=keelson-$$
results=$checkout/bin/kind-results
export KIND_EXPERIMENTAL_PROVIDER=docker
docker info >/dev/null

docker build --file test/kind/Dockerfile --tag keelson-node:latest .
rm -rf "$results" && mkdir -p "$results"
private=$(mktemp -d)
export KUBECONFIG=$private/outside
finish() {
	"$kind" export logs --name "$name" "$results/logs" || true
	"$kind" delete cluster --name "$name"
	rm -r "$private"
}
trap finish EXIT
"$kind" create cluster --name "$name" --config test/kind/cluster.yaml --image keelson-node:latest --retain --wait 5m
"$kind" get kubeconfig --name "$name" --internal >"$private/inside"

node() { docker exec "$name-control-plane" "$@"; }
versions=$(node kubectl get nodes -o 'jsonpath={range .items[*]}{.status.nodeInfo.kubeletVersion}{"\n"}{end}')
if grep -v +keelson <<<"$versions"; then
	echo "Some nodes do not run Keelson" >&2
	exit 1
fi

# ginkgo holds each [Serial] spec back until the others have ended.
docker run --rm --network kind --user "$(id -u):$(id -g)" --env HOME=/tmp --workdir /tmp \
	--volume "$private/inside:/kubeconfig:ro" --volume "$results:/results" \
	--entrypoint /usr/local/bin/ginkgo "registry.k8s.io/conformance:$(node cat /kind/version)" \
	--procs="${JOBS:-8}" --timeout=3h --no-color --silence-skips --fail-on-empty \
	--label-filter=Conformance ${FOCUS:+"--focus=$FOCUS"} ${SKIP:+"--skip=$SKIP"} \
	/usr/local/bin/e2e.test -- --kubeconfig=/kubeconfig --provider=skeleton --num-nodes=2 --report-dir=/results
