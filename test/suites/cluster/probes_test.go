package cluster

import (
	"fmt"
	"strconv"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

func networkProbe(handler v1.ProbeHandler) *v1.Probe {
	return &v1.Probe{ProbeHandler: handler, PeriodSeconds: 1, TimeoutSeconds: 60}
}

func httpProbe(port int32) *v1.Probe {
	return networkProbe(v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Port: intstr.FromInt32(port)}})
}

func tcpProbe(port int32) *v1.Probe {
	return networkProbe(v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{Port: intstr.FromInt32(port)}})
}

func TestFailingLivenessProbeRestartsTheContainer(t *testing.T) {
	f := parallel(t)
	app := labtest.Shell("app", labtest.Idle)
	app.LivenessProbe = labtest.ExecProbe("[ ! -e /tmp/sick ] || { echo feeling sick; false; }")
	pod := f.Start(labtest.NewPod("patient", node1, app))

	_, _ = f.Exec(pod, "touch /tmp/sick") // the kill may cut the command short
	after := f.Await(pod.Name, "has restarted", labtest.Restarted("app", 1))
	if last := labtest.StatusOf(after, "app").LastTerminationState.Terminated; last == nil || last.ContainerID != labtest.StatusOf(pod, "app").ContainerID {
		t.Errorf("the last state is %v, want the end of the first container", last)
	}
	f.AwaitEvent(pod.Name, "Unhealthy", "feeling sick")
	f.AwaitEvent(pod.Name, "Killing", "failed liveness probe")
}

// With a period of an hour, only early tries can make these pods Ready; and with
// a threshold of one, an early failure that counted would kill the container.
func TestPodIsReadySoonAfterItListens(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		server string
		probe  *v1.Probe
	}{
		"http": {"netexec --http-port=8080", httpProbe(8080)},
		"tcp":  {"netexec --http-port=8080", tcpProbe(8080)},
		"grpc": {"grpc-health-checking --port=5000", networkProbe(v1.ProbeHandler{GRPC: &v1.GRPCAction{Port: 5000}})},
	} {
		t.Run(name, func(t *testing.T) {
			f := parallel(t)
			app := labtest.Shell("app", "sleep 0.5; exec /agnhost "+c.server)
			c.probe.PeriodSeconds, c.probe.FailureThreshold = 3600, 1
			app.Image, app.StartupProbe, app.ReadinessProbe = lab.Agnhost, c.probe, c.probe

			pod := f.Start(labtest.NewPod("prompt", node2, app))
			if count := labtest.StatusOf(pod, "app").RestartCount; count != 0 {
				t.Errorf("the container restarted %d times", count)
			}
			if events := f.Events("reason=Unhealthy"); len(events) > 0 {
				t.Errorf("an early try drew an event: %s", events[0].Message)
			}
		})
	}
}

func TestNoProbeRunsBeforeItsInitialDelay(t *testing.T) {
	f := parallel(t)
	b := f.sharedDir(node1)
	const delay = 4
	app := labtest.Shell("app", labtest.Idle)
	app.ReadinessProbe = labtest.ExecProbe(note("$(date +%s)"))
	app.ReadinessProbe.InitialDelaySeconds = delay
	pod := f.Start(b.pod("delayed", app))

	journal := b.read("journal")
	if len(journal) == 0 {
		t.Fatal("the pod is Ready, and its probe never ran")
	}
	first, err := strconv.ParseInt(journal[0], 10, 64)
	f.Must(err)
	if waited := first - labtest.StatusOf(pod, "app").State.Running.StartedAt.Unix(); waited < delay {
		t.Errorf("the first probe ran after %d s, want at least %d", waited, delay)
	}
}

func TestProbesLeaveNoSocketsInTimeWait(t *testing.T) {
	f := parallel(t)
	containers := []v1.Container{echoServer()}
	for i := range 8 {
		c := labtest.Shell(fmt.Sprint("prober-", i), labtest.Idle)
		c.ReadinessProbe, c.LivenessProbe = httpProbe(httpPort), tcpProbe(httpPort)
		c.LivenessProbe.FailureThreshold = 1000
		containers = append(containers, c)
	}
	pod := f.Start(labtest.NewPod("probed", node1, containers...))

	const probes = 200
	f.Eventually("the probes to add up", func() error {
		out, err := f.Exec(pod, `awk '/^Tcp: [0-9]/ {print $7}' /proc/net/snmp`) // PassiveOpens
		f.Must(err)
		accepted, err := strconv.Atoi(out)
		f.Must(err)
		return labtest.Want(accepted >= probes, "the pod has accepted %d connections", accepted)
	})
	inPod, err := f.Exec(pod, "ss -Htn state time-wait")
	f.Must(err)
	onNode := f.On(node1, "ss -Htn state time-wait dst "+pod.Status.PodIP)
	if left := labtest.Lines(inPod + "\n" + onNode); len(left) > probes/10 {
		t.Errorf("%d probes left %d sockets in TIME_WAIT: %d on the node", probes, len(left), len(labtest.Lines(onNode)))
	}
}
