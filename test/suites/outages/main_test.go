// Package outages tests a node that loses its API server: for minutes, silently, or across a reboot.
//
// The tests need root and bin/keelson, and take turns on a lab of one node. One waits out a
// real ten minutes, unless -short is given.
package outages

import (
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// promptly is ten times the longest pause between an agent's tries, for a busy machine's sake.
const promptly = 30 * time.Second

// Set once, before any test runs.
var (
	cluster *lab.Cluster
	node    *lab.Node
)

func TestMain(m *testing.M) {
	labtest.Main(m, lab.Options{Name: "outages", Nodes: []lab.Agent{{Kind: lab.Keelson}}}, func(c *lab.Cluster) error {
		cluster, node = c, c.Nodes[0]
		return nil
	})
}

// A fixture has a folder on the node, which its pods see as /board, and which outlasts a reboot.
type fixture struct {
	*labtest.Fixture
	board string
}

func begin(t *testing.T) *fixture {
	f := &fixture{Fixture: labtest.Begin(t, cluster)}
	f.WaitTimeout, f.board = 3*time.Minute, "/mnt/"+f.NS
	f.On(node, "mkdir "+f.board)
	f.Must(node.WaitReady(f.Ctx))
	return f
}

// pod describes one whose container notes each of its runs on the board.
func (f *fixture) pod(name, script string) *v1.Pod {
	app := labtest.Shell("app", "echo >>/board/"+name+".runs; "+script)
	app.VolumeMounts = []v1.VolumeMount{{Name: "board", MountPath: "/board"}}
	pod := labtest.NewPod(name, node, app)
	pod.Labels = map[string]string{"app": name}
	pod.Spec.Tolerations = []v1.Toleration{{Operator: v1.TolerationOpExists}}
	pod.Spec.Volumes = []v1.Volume{{Name: "board", VolumeSource: v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: f.board}}}}
	return pod
}

// job describes a pod that succeeds on a cue of its name, and would be restarted if it were taken to have failed.
func (f *fixture) job(name string) *v1.Pod {
	pod := f.pod(name, "until [ -e /board/"+name+" ]; do sleep 0.5; done")
	pod.Spec.RestartPolicy = v1.RestartPolicyOnFailure
	return pod
}

func (f *fixture) cue(name string) { f.On(node, "touch "+f.board+"/"+name) }

func (f *fixture) hasRun(pod string, times int) func() error {
	return func() error {
		got := f.On(node, "cat "+f.board+"/"+pod+".runs | wc -l")
		return labtest.Want(got == fmt.Sprint(times), "pod %s has run %s times, want %d", pod, got, times)
	}
}

// hasStopped checks the runtime, and so needs no API server.
func (f *fixture) hasStopped(pod *v1.Pod) func() error {
	return func() error {
		_, containers := f.InRuntime(node, pod)
		for _, c := range containers {
			if state := c.GetState().String(); state != "CONTAINER_EXITED" {
				return fmt.Errorf("pod %s has a container in state %s", pod.Name, state)
			}
		}
		return nil
	}
}

// serving is a script that serves what another prints.
func serving(script string) string {
	return "mkdir /www; { " + script + "; } >/www/index.html; httpd -p 8080 -h /www; " + labtest.Idle
}

// expose returns the address of a new Service for a pod.
func (f *fixture) expose(pod string) string {
	f.Helper()
	service, err := f.Client.CoreV1().Services(f.NS).Create(f.Ctx, &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: pod},
		Spec:       v1.ServiceSpec{Selector: map[string]string{"app": pod}, Ports: []v1.ServicePort{{Port: 8080}}},
	}, metav1.CreateOptions{})
	f.Must(err)
	return service.Spec.ClusterIP
}

// answers checks that the node gets this text from a Service.
func answers(ip, want string, limit time.Duration) func() error {
	return func() error {
		client := node.HTTP(nil)
		client.Timeout = limit
		reply, err := client.Get("http://" + net.JoinHostPort(ip, "8080"))
		if err != nil {
			return err
		}
		defer func() { _ = reply.Body.Close() }()
		body, err := io.ReadAll(reply.Body)
		if err != nil {
			return err
		}
		return labtest.Want(strings.TrimSpace(string(body)) == want, "the Service says %q, want %q", body, want)
	}
}

// cutOff has the hub drop what passes between the API server and these ports of the node, or all if none is given.
func (f *fixture) cutOff(ports ...string) (heal func()) {
	f.Helper()
	if len(ports) == 0 {
		ports = []string{"1:65535"}
	}
	rules := func(verb string) {
		for _, port := range ports {
			_, err := cluster.Hub.Run(f.Ctx, "sh", "-ec", fmt.Sprintf(
				"iptables -w %[1]s INPUT -p tcp -s %[2]s --sport %[3]s --dport 6443 -j DROP\n"+
					"iptables -w %[1]s OUTPUT -p tcp -d %[2]s --dport %[3]s --sport 6443 -j DROP", verb, node.IP, port))
			if err != nil {
				f.Error(err)
			}
		}
	}
	rules("-A")
	heal = sync.OnceFunc(func() { rules("-D") })
	f.Cleanup(heal)
	return heal
}

// soon runs waits that must each end promptly, and logs how long they took.
func (f *fixture) soon(what string, waits func()) {
	f.Helper()
	usual, began := f.WaitTimeout, time.Now()
	defer func() { f.WaitTimeout = usual }()
	f.WaitTimeout = promptly
	waits()
	f.Logf("%s after %v", what, time.Since(began).Round(100*time.Millisecond))
}
