package cluster

import (
	"fmt"
	"os"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

const httpPort, udpPort = 8080, 8081

// echoServer answers with its pod's name, over HTTP and UDP.
func echoServer() v1.Container {
	return v1.Container{
		Name: "app", Image: lab.Agnhost, ReadinessProbe: httpProbe(httpPort),
		Args: []string{"netexec", fmt.Sprint("--http-port=", httpPort), fmt.Sprint("--udp-port=", udpPort)},
	}
}

func askTCP(host string, port int32) string {
	return fmt.Sprintf("curl -sS --max-time 5 http://%s:%d/hostname", host, port)
}

func askUDP(host string, port int32) string {
	return fmt.Sprintf("echo hostname | nc -u -w 1 %s %d", host, port)
}

// serve starts pods behind the Service echo, which has port 80 for TCP and 81 for UDP.
func (f *fixture) serve(kind v1.ServiceType, backends ...*v1.Pod) *v1.Service {
	f.Helper()
	labels := map[string]string{"app": "echo"}
	for _, pod := range backends {
		pod.Labels = labels
		f.Create(pod)
	}
	service, err := client.CoreV1().Services(f.NS).Create(f.Ctx, &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: "echo"},
		Spec: v1.ServiceSpec{Type: kind, Selector: labels, Ports: []v1.ServicePort{
			{Name: "tcp", Port: 80, TargetPort: intstr.FromInt32(httpPort)},
			{Name: "udp", Port: 81, TargetPort: intstr.FromInt32(udpPort), Protocol: v1.ProtocolUDP},
		}},
	}, metav1.CreateOptions{})
	f.Must(err)
	for _, pod := range backends {
		f.Await(pod.Name, "is Ready", labtest.IsReady)
	}
	return service
}

// startClient starts a pod on the first node that has curl, nc and dig.
func (f *fixture) startClient() *v1.Pod {
	f.Helper()
	return f.Start(labtest.NewPod("client", node1, v1.Container{Name: "app", Image: lab.Agnhost}))
}

func TestClusterIPReachesAnotherNode(t *testing.T) {
	f := parallel(t)
	ip := f.serve(v1.ServiceTypeClusterIP, labtest.NewPod("server", node2, echoServer())).Spec.ClusterIP
	caller, server := f.startClient(), f.Get("server")

	for _, ask := range []string{askTCP(ip, 80), askUDP(ip, 81)} {
		f.Eventually("a reply to a pod on the other node", f.Prints(caller, ask, "server"))
		f.Eventually("a reply to the server itself", f.Prints(server, ask, "server"))
		f.Eventually("a reply to the other node", func() error {
			got := f.On(node1, ask+" 2>&1; true")
			return labtest.Want(got == "server", "%s printed %q", ask, got)
		})
	}
}

func TestNodePortAnswersOnEveryNode(t *testing.T) {
	f := parallel(t)
	ports := f.serve(v1.ServiceTypeNodePort, labtest.NewPod("server", node2, echoServer())).Spec.Ports

	// Each node asks the other, so the request arrives from outside.
	for i, node := range nodes {
		target := nodes[1-i].IP
		for _, ask := range []string{askTCP(target, ports[0].NodePort), askUDP(target, ports[1].NodePort)} {
			f.Eventually("a reply to "+node.Name, func() error {
				got := f.On(node, ask+" 2>&1; true")
				return labtest.Want(got == "server", "%s printed %q", ask, got)
			})
		}
	}
}

func TestServiceIsFoundByName(t *testing.T) {
	f := parallel(t)
	f.serve(v1.ServiceTypeClusterIP, labtest.NewPod("server", node2, echoServer()))
	callers := []*v1.Pod{f.startClient(), f.Get("server")}

	for _, caller := range callers {
		for _, name := range []string{"echo", "echo." + f.NS + ".svc.cluster.local"} {
			f.Eventually("a reply by name", f.Prints(caller, askTCP(name, 80), "server"))
		}
	}
}

func TestFailingReadinessProbeTakesAPodOutOfItsService(t *testing.T) {
	f := parallel(t)
	b := f.sharedDir(node2)
	fickle := echoServer()
	fickle.ReadinessProbe = labtest.ExecProbe("[ ! -e /board/sick ]")
	ip := f.serve(v1.ServiceTypeClusterIP, labtest.NewPod("steady", node1, echoServer()), b.pod("fickle", fickle)).Spec.ClusterIP
	caller := f.startClient()
	// Thirty requests miss one of two backends once in a billion times.
	whoAnswers := "for i in $(seq 30); do " + askTCP(ip, 80) + " || { echo failure; break; }; echo; done | sort -u | xargs"
	f.Eventually("both pods to answer", f.Prints(caller, whoAnswers, "fickle steady"))

	b.cue("sick")
	f.Await("fickle", "is unready", func(p *v1.Pod) bool { return !labtest.IsReady(p) })
	f.Eventually("one pod to answer", f.Prints(caller, whoAnswers, "steady"))

	f.Must(os.Remove(b.file("sick")))
	f.Await("fickle", "is Ready again without a restart", labtest.Restarted("app", 0))
	f.Eventually("both pods to answer again", f.Prints(caller, whoAnswers, "fickle steady"))
}
