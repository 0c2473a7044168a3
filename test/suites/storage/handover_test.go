package storage

import (
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/csi/rig"
	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// mount gives each volume a pod, and waits for them all.
func (f fixture) mount(node *lab.Node, specs ...rig.Volume) (volumes []*volume, pods []*v1.Pod) {
	f.Helper()
	for _, spec := range specs {
		v := f.provision(spec)
		f.use(v, user(v.Claim, node, v))
		volumes = append(volumes, v)
	}
	for _, v := range volumes {
		pods = append(pods, f.awaitMounted(v))
	}
	return volumes, pods
}

func (f fixture) handToStock(node *lab.Node) {
	f.Helper()
	f.StopAgent(node, syscall.SIGTERM)
	f.Must(node.Start(f.Ctx, lab.Agent{Kind: lab.Stock, NoProxy: true}))
}

// assertAdopted checks that a change of agent left pods and their volumes alone.
func (f fixture) assertAdopted(node *lab.Node, volumes []*volume, pods []*v1.Pod) {
	f.Helper()
	for i, v := range volumes {
		f.Must(f.RunsOnly(node, pods[i]))
		f.assertCalls(v, unpublish, 0)
		f.assertCalls(v, unstage, 0)
		f.assertCalls(v, "ControllerUnpublishVolume", 0)
		f.Must(labtest.Want(f.inUse(node, v), "%s does not report %s in use", node.Name, v.Claim))
	}
}

func TestEachAgentAdoptsAndReleasesWhatTheOtherMounted(t *testing.T) {
	f := serial(t)
	ours, ourPods := f.mount(node2, files("keelsons-files"), device("keelsons-device"))

	f.handToStock(node2)
	stocks, stocksPods := f.mount(node2, files("stocks-files"), device("stocks-device"))
	f.assertAdopted(node2, ours, ourPods)
	f.release(ours...)

	f.RestartAgent(node2)
	f.Settle(node2)
	f.assertAdopted(node2, stocks, stocksPods)
	for _, pod := range stocksPods {
		f.AssertUndisturbed(pod)
	}
	f.release(stocks...)
}

// This shows that the driver, the rig and these tests' checks ask nothing that stock does not do.
func TestDriverWorksOnStock(t *testing.T) {
	if testing.Short() {
		t.Skip("this tests the driver, and stock makes it wait")
	}
	f := serial(t)
	f.WaitTimeout *= 2
	f.handToStock(node2)
	volumes, pods := f.mount(node2, growable("files"), device("device"))
	for _, v := range volumes {
		f.expand(v)
	}
	for i, v := range volumes {
		f.awaitExpanded(v, pods[i])
	}
	f.awaitStats(node2, "files")
	f.release(volumes...)
}
