// Package distributions starts Keelson with the settings that each distribution gives a node, and runs a pod.
//
// Each file in testdata is a case. It has the lab's addresses, node name and credentials in place of the distribution's,
// and credential providers that only fail. cmd/keelson/takeover checks the same cases without a lab.
package distributions

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/cert"
	"sigs.k8s.io/yaml"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

const (
	proxyFile = "/etc/keelson/kube-proxy.yaml"
	// manifestAddress is where the case of Talos has its staticPodURL.
	manifestAddress = "127.0.0.1:10280"
)

// A distribution is one case.
type distribution struct {
	// Kubelet and KubeProxy are flags. Without the second, the node has no proxy.
	Kubelet, KubeProxy []string
	Files              map[string]string
	// ExistingNode means that the Node is there before Keelson starts.
	ExistingNode bool
	// Warnings maps a part of each warning about the settings to the reason why it does not matter.
	Warnings map[string]string
	Checks   []check
}

// A check shows that a setting took effect. It has a script for the pod or the node, or a JSONPath into the Node.
type check struct{ InPod, OnNode, OfNode, Want string }

// Set once, before any test runs.
var (
	cluster *lab.Cluster
	node    *lab.Node
	keelson string
)

func TestMain(m *testing.M) {
	// The lab's own agent runs first, and so sets the tunables that protectKernelDefaults asks for.
	labtest.Main(m, lab.Options{Name: "distributions", Nodes: []lab.Agent{{Kind: lab.Keelson}}}, func(c *lab.Cluster) (err error) {
		cluster, node = c, c.Nodes[0]
		if keelson, err = labtest.Program(); err != nil {
			return err
		}
		return prepareNode(context.Background())
	})
}

// prepareNode makes what the cases expect of a host: a serving certificate, system.slice and a server of manifests.
func prepareNode(ctx context.Context) error {
	certificate, key, err := cert.GenerateSelfSignedCertKey(node.IP, nil, nil)
	if err != nil {
		return err
	}
	const makeSlice = `cd /sys/fs/cgroup; if [ -f cgroup.procs ]; then mkdir -p system.slice; else mkdir -p cpu/system.slice memory/system.slice pids/system.slice; fi`
	_, err = node.Run(ctx, "sh", "-c", makeSlice)
	return errors.Join(err, node.Stop(ctx),
		node.WriteFile(ctx, "/etc/kubernetes/pki/serving.crt", string(certificate), 0o644),
		node.WriteFile(ctx, "/etc/kubernetes/pki/serving.key", string(key), 0o600),
		node.InNetwork(serveManifests))
}

func serveManifests() error {
	listener, err := net.Listen("tcp", manifestAddress)
	if err != nil {
		return err
	}
	go func() {
		_ = http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { // until the tests end
			_, _ = fmt.Fprintf(w, `{apiVersion: v1, kind: PodList, items: [{metadata: {name: from-url}, spec: {containers: [{name: app, image: %q}]}}]}`, lab.Pause)
		}))
	}()
	return nil
}

type fixture struct {
	*labtest.Fixture
	distribution
}

func TestEachDistributionsSettingsRunAPod(t *testing.T) {
	paths, _ := filepath.Glob("testdata/*.yaml") // the pattern is sound
	if len(paths) == 0 {
		t.Fatal("there are no cases")
	}
	for _, path := range paths {
		t.Run(strings.TrimSuffix(filepath.Base(path), ".yaml"), func(t *testing.T) {
			// This runs after the fixture's own cleanup, which needs the agent.
			t.Cleanup(func() {
				if err := node.StopDaemon(context.Background(), "keelson", syscall.SIGTERM); err != nil {
					t.Error(err)
				}
			})
			f := fixture{Fixture: labtest.Begin(t, cluster)}
			f.WaitTimeout = 2 * labtest.WaitTimeout
			text, err := os.ReadFile(path)
			f.Must(errors.Join(err, yaml.UnmarshalStrict(text, &f.distribution)))
			f.start()
			f.initializeNode()
			pod := f.Start(labtest.NewPod("web", node, labtest.Shell("app", "echo started; hostname >/tmp/index.html; httpd -f -p 8080 -h /tmp & "+labtest.Idle)))
			f.awaitLogs(pod)
			f.assertAnonymousIsRefused()
			f.assertStartsAreTimed()
			if f.KubeProxy != nil {
				f.callService(pod)
			}
			for _, c := range f.Checks {
				f.Eventually("a setting to take effect", func() error { return f.verify(pod, c) })
			}
		})
	}
}

// start runs Keelson with the case's files and flags, on a node that has no Node.
func (f fixture) start() {
	for path, text := range f.Files {
		if !regexp.MustCompile(`^/(etc|opt|run|var/lib)/`).MatchString(filepath.Clean(path)) {
			f.Fatalf("%s is not in a folder that a node has to itself", path)
		}
		f.Must(node.WriteFile(f.Ctx, path, text, 0o755))
	}
	f.Kubectl("delete", "node", node.Name, "--ignore-not-found")
	if f.ExistingNode {
		f.Must(cluster.Apply(f.Ctx, "{apiVersion: v1, kind: Node, metadata: {name: "+node.Name+"}}"))
	}
	// A lab node has the host's swap and cgroup version, and one runtime. That runtime's cgroup driver wins by itself.
	command := slices.Concat([]string{keelson}, f.Kubelet,
		[]string{"--fail-swap-on=false", "--fail-cgroupv1=false", "--container-runtime-endpoint=unix://" + lab.RuntimeSocket})
	if f.KubeProxy != nil {
		f.writeProxyConfig()
		command = append(command, "--proxy-config="+proxyFile)
	}
	f.Must(node.StartDaemon(f.Ctx, "keelson", command...))
}

// writeProxyConfig turns kube-proxy's flags into the proxy half's file, with the lab's credentials.
func (f fixture) writeProxyConfig() {
	const written = "/tmp/kube-proxy.yaml"
	_, err := node.Run(f.Ctx, slices.Concat([]string{keelson, "proxy", "--write-config-to=" + written}, f.KubeProxy)...)
	f.Must(err)
	var fields map[string]any
	f.Must(yaml.Unmarshal([]byte(f.On(node, "cat "+written)), &fields))
	fields["clientConnection"].(map[string]any)["kubeconfig"] = "/var/lib/kube-proxy/kubeconfig.conf"
	fields["conntrack"].(map[string]any)["maxPerCore"] = 0 // the limit is the host's
	if _, err := os.Stat("/proc/net/ip_vs"); fields["mode"] == "ipvs" && err != nil {
		f.Log("the kernel has no IPVS, so the mode is iptables")
		fields["mode"] = "iptables"
	}
	text, err := yaml.Marshal(fields)
	f.Must(errors.Join(err, node.WriteFile(f.Ctx, proxyFile, string(text), 0o644)))
}

// initializeNode does the work of a cloud controller, and waits until the Node is Ready.
func (f fixture) initializeNode() {
	var object *v1.Node
	f.Eventually("the Node to register", func() (err error) {
		if _, running := node.PID("keelson"); !running {
			f.Fatal("Keelson has exited")
		}
		object, err = f.Client.CoreV1().Nodes().Get(f.Ctx, node.Name, metav1.GetOptions{})
		return err
	})
	f.Kubectl("patch", "node", node.Name, "-p", fmt.Sprintf(`{"spec": {"podCIDR": %q, "podCIDRs": [%[1]q]}}`, node.PodCIDR))
	external := slices.Contains(f.Kubelet, "--cloud-provider=external")
	if slices.ContainsFunc(object.Spec.Taints, func(t v1.Taint) bool { return strings.HasSuffix(t.Key, "/uninitialized") }) != external {
		f.Fatalf("the Node has the taints %v", object.Spec.Taints)
	}
	if external {
		f.Kubectl("patch", "node", node.Name, "--subresource=status", "--type=merge", "-p", `{"status": {"addresses": [{"type": "InternalIP", "address": "`+node.IP+`"}]}}`)
		f.Kubectl("taint", "node", node.Name, "node.cloudprovider.kubernetes.io/uninitialized-")
	}
	f.Eventually("the Node to be Ready", func() error { return f.NodeIsReady(node) })
}

// awaitLogs reads a pod's log through the API server, and approves the serving certificate that this may need.
func (f fixture) awaitLogs(pod *v1.Pod) {
	f.Eventually("the pod's log", func() error {
		requests, err := f.Client.CertificatesV1().CertificateSigningRequests().List(f.Ctx, metav1.ListOptions{})
		f.Must(err)
		for _, request := range requests.Items {
			if len(request.Status.Conditions) == 0 {
				f.Kubectl("certificate", "approve", request.Name)
			}
		}
		text, err := f.Pods.GetLogs(pod.Name, &v1.PodLogOptions{}).DoRaw(f.Ctx)
		return errors.Join(err, labtest.Want(string(text) == "started\n", "it is %q", text))
	})
}

func (f fixture) assertAnonymousIsRefused() {
	reply, err := cluster.Hub.HTTP(&tls.Config{InsecureSkipVerify: true}).Get("https://" + node.IP + ":10250/pods")
	f.Must(err)
	f.Must(errors.Join(reply.Body.Close(), labtest.Want(reply.StatusCode == http.StatusUnauthorized, "an anonymous request got %s", reply.Status)))
}

// assertStartsAreTimed checks the series that only a new node and a new pod have.
func (f fixture) assertStartsAreTimed() {
	const positive = ` (0\.\d*[1-9]|[1-9]).*`
	nodeStart := positive
	if f.ExistingNode {
		nodeStart = " 0"
	}
	f.Eventually("the metrics", func() error {
		text := f.Kubectl("get", "--raw", "/api/v1/nodes/"+node.Name+"/proxy/metrics")
		for _, line := range []string{
			"cgroup_version [12]", "pod_start_sli_duration_seconds_count 1", "pod_start_sli_duration_seconds_sum" + positive,
			`http_requests_total{long_running="false",method="GET",path="pods",server_type="readwrite"} 1`,
			"node_startup_duration_seconds" + nodeStart, "node_startup_registration_duration_seconds" + nodeStart,
		} {
			if !regexp.MustCompile("(?m)^kubelet_" + line + "$").MatchString(text) {
				return fmt.Errorf("no line is like kubelet_%s", line)
			}
		}
		return nil
	})
}

func (f fixture) callService(pod *v1.Pod) {
	f.Kubectl("label", "pod", pod.Name, "app=web")
	address := f.Kubectl("expose", "pod", pod.Name, "--port=80", "--target-port=8080", "-o=jsonpath={.spec.clusterIP}")
	client := node.HTTP(nil)
	client.Timeout = 5 * time.Second
	f.Eventually("the Service to answer", func() error {
		reply, err := client.Get("http://" + address)
		if err != nil {
			return err
		}
		body, err := io.ReadAll(reply.Body)
		return errors.Join(err, reply.Body.Close(), labtest.Want(string(body) == pod.Name+"\n", "it said %q", body))
	})
}

func (f fixture) verify(pod *v1.Pod, c check) (err error) {
	var got string
	switch {
	case c.InPod != "":
		got, err = f.Exec(pod, c.InPod)
	case c.OnNode != "":
		got, err = node.Run(f.Ctx, "sh", "-c", c.OnNode)
	default:
		got = f.Kubectl("get", "node", node.Name, "-o=jsonpath="+c.OfNode)
	}
	return errors.Join(err, labtest.Want(strings.TrimSpace(got) == c.Want, "%s%s%s gave %q, want %q", c.InPod, c.OnNode, c.OfNode, got, c.Want))
}
