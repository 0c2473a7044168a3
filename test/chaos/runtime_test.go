package main

import (
	"maps"
	"testing"
)

func TestOnlyRunsThatContainerdSpoiledAreExcused(t *testing.T) {
	const log = `msg="RunPodSandbox for name:\"web\" uid:\"u\" namespace:\"default\" returns sandbox id \"s1\""
msg="CreateContainer within sandbox \"s1\" for name:\"init\" returns container id \"c1\""
msg="CreateContainer within sandbox \"s1\" for name:\"init\" attempt:1 returns container id \"c2\""
msg="CreateContainer within sandbox \"s1\" for name:\"app\" returns container id \"c3\""
msg="StartContainer for \"c1\" failed" error="rpc error: code = Unknown desc = failed to start containerd task \"c1\": context canceled"
msg="cleaning leaked shim process" id=c1 namespace=k8s.io
msg="cleaning leaked shim process" id=c2 namespace=k8s.io
msg="cleaning leaked shim process" id=s1 namespace=k8s.io
msg="StartContainer for \"c3\" failed" error="rpc error: code = Unknown desc = failed to create containerd task: failed to create shim task: context canceled"
msg="CreateContainer within sandbox \"s1\" for name:\"app\" attempt:1 returns container id \"c4\""
msg="StartContainer for \"c4\" failed" error="rpc error: code = Unknown desc = failed to update container \"c4\" state: failed to checkpoint status"
msg="CreateContainer within sandbox \"s1\" for name:\"app\" attempt:2 returns container id \"c5\""
msg="Failed to load container status for \"c5\"" error="failed to load task"
`
	if got := spoiledRuns(log); !maps.Equal(got, map[string]int{"web init": 2, "web app": 2}) {
		t.Errorf("got %v", got)
	}
}
