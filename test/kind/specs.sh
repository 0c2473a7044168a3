# Sourced by the scripts that run upstream's specs. Sets the flags of ginkgo and of e2e.test, and defines a check.
# shellcheck shell=bash disable=SC2034

# ginkgo holds each [Serial] spec back until the others have ended.
ginkgo_flags=(--procs="${JOBS:-8}" --timeout=3h --no-color --silence-skips --fail-on-empty
	--label-filter=Conformance ${FOCUS:+"--focus=$FOCUS"} ${SKIP:+"--skip=$SKIP"})
e2e_flags=(--provider=skeleton --num-nodes=2)

# require_keelson KUBECTL... fails unless the cluster has three nodes, and each runs Keelson.
require_keelson() {
	local versions
	versions=$("$@" get nodes -o 'jsonpath={range .items[*]}{.status.nodeInfo.kubeletVersion}{"\n"}{end}')
	if [ "$(grep -c +keelson <<<"$versions")" != 3 ]; then
		echo "Want three nodes that run Keelson, and found: $versions" >&2
		return 1
	fi
}
