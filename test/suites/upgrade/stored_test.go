package upgrade

import (
	"fmt"
	"strings"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/harness/labtest"
)

const (
	offlineCopy = "/var/lib/kubelet/keelson_offline"
	// releasedCopy keeps the offline copy as the release left it, since its successor writes its own.
	releasedCopy = "/mnt/released-copy"
)

// replace does what a package's upgrade does. One manifest breaks meanwhile, so that only the release's record holds its pod.
func (n node) replace() {
	program, err := labtest.Program()
	n.Must(err)
	n.Must(n.lab.Stop(n.Ctx))
	n.On(n.lab, "cd /var/lib/kubelet && ls keelson_static_pods cpu_manager_state allocated_pods_state && cp -a "+offlineCopy+" "+releasedCopy)
	n.Must(n.lab.WriteFile(n.Ctx, manifestOf("broken"), "{apiVersion: v1, kind: Pod, metadata: {", 0o644))
	n.Must(n.lab.Start(n.Ctx, agent(program, n.mode)))
	n.serveNewService()
	n.Settle(n.lab)
}

func (n node) assertNothingSetAside() {
	n.Helper()
	if aside := n.On(n.lab, "find /var/lib/kubelet -maxdepth 3 -name '*.corrupt' -o -name '*.rejected' -o -name '*.damaged'"); aside != "" {
		n.Errorf("files were set aside:\n%s", aside)
	}
}

// bootOffline boots with no API server, from the copy that the release wrote. The pods have been
// deleted since, and their folders with them, so all that they now get comes from that copy.
func (n node) bootOffline() {
	n.rebootWithoutAPIServer(func() { n.On(n.lab, "rm -r "+offlineCopy+" && cp -a "+releasedCopy+" "+offlineCopy) })

	// The copy has the backend that has left the Services since.
	n.awaitAnswer(n.Cluster.Hub.Dial, n.nodePort, "leaving")
	n.awaitAnswer(n.lab.Dial, n.clusterIP, "staying")
	n.Eventually("the pod with volumes to have them all", func() error {
		log := n.On(n.lab, "cat /var/log/pods/"+n.NS+"_volumes_*/app/*.log || true")
		return labtest.Want(strings.HasSuffix(log, " "+seen("blue", 1)), "its log is %q", log)
	})
	for _, pod := range n.running {
		if pod.Name != n.staticPods()[0] {
			n.Eventually("pod "+pod.Name+" to run", n.runsApp(pod))
		}
	}
	n.assertFinishedOnce()
	n.assertNothingSetAside()
}

func (n node) rebootWithoutAPIServer(beforeAgent func()) {
	today := n.lab.Agent()
	n.Must(n.lab.Stop(n.Ctx))
	n.Must(n.lab.PowerOff(n.Ctx))
	_, err := n.Cluster.Hub.Run(n.Ctx, "iptables", "-w", "-A", "INPUT", "-s", n.lab.IP, "-p", "tcp", "--dport", "6443", "-j", "DROP")
	n.Must(err)
	n.Must(n.lab.PowerOn(n.Ctx))
	beforeAgent()
	n.Must(n.lab.Start(n.Ctx, today))
}

// runsApp asks the runtime, and so needs no API server.
func (n node) runsApp(pod *v1.Pod) func() error {
	return func() error {
		_, containers := n.InRuntime(n.lab, pod)
		for _, c := range containers {
			if c.GetMetadata().GetName() == "app" && c.GetState() == rt.ContainerState_CONTAINER_RUNNING {
				return nil
			}
		}
		return fmt.Errorf("the runtime has %v", containers)
	}
}
