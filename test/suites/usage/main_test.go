// Package usage tests the node's metrics in the lab: against known workloads, against
// a stock node, and through metrics-server.
package usage

import (
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/intstr"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// The first node runs Keelson. The second, which -short leaves out, runs stock.
var cluster *lab.Cluster

func TestMain(m *testing.M) {
	flag.Parse()
	const config = "volumeStatsAggPeriod: 3s"
	nodes := []lab.Agent{{Kind: lab.Keelson, Config: config}}
	if !testing.Short() {
		nodes = append(nodes, lab.Agent{Kind: lab.Stock, Config: config})
	}
	labtest.Main(m, lab.Options{Name: "usage", Nodes: nodes}, func(c *lab.Cluster) error {
		cluster = c
		return nil
	})
}

type fixture struct{ *labtest.Fixture }

func begin(t *testing.T) fixture {
	f := fixture{labtest.Begin(t, cluster)}
	f.WaitTimeout = 3 * time.Minute
	return f
}

// What the steady workload uses.
const (
	mebi                                         = 1 << 20
	inMemory, inLayer, inVolume, inLog, sentOver = 128 * mebi, 8 * mebi, 16 * mebi, mebi, 8 * mebi
	cores                                        = 0.1
)

// steadyScript fills each store once, and then spins against its CPU limit.
const steadyScript = `set -e
fill() { dd if=/dev/zero of=$1 bs=1M count=$2 2>/dev/null; }
fill /memory/held 120; fill /memory/sent 8; fill /layer 8; fill /scratch/file 16
ln /scratch/file /scratch/again; ln -s /usr /scratch/away
yes $(printf %01023d 0) | head -n 1024
httpd -p 8080 -h /memory
trap 'exit 0' TERM
while :; do :; done`

const claimManifest = `
apiVersion: v1
kind: PersistentVolume
metadata: {name: %[1]s-%[2]s}
spec:
  capacity: {storage: 1Gi}
  accessModes: [ReadWriteOnce]
  claimRef: {namespace: %[1]s, name: %[2]s}
  local: {path: /mnt/%[1]s}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [%[2]s]}]}]}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {namespace: %[1]s, name: %[2]s}
spec:
  accessModes: [ReadWriteOnce]
  storageClassName: ""
  volumeName: %[1]s-%[2]s
  resources: {requests: {storage: 1Gi}}
`

// startSteady runs the workload on each node, in a pod and with a claim that are named for the node.
func (f fixture) startSteady(nodes ...*lab.Node) {
	f.Helper()
	for _, node := range nodes {
		f.On(node, "mkdir -p /mnt/"+f.NS)
		f.Must(cluster.Apply(f.Ctx, fmt.Sprintf(claimManifest, f.NS, node.Name)))
		f.Cleanup(func() { f.Kubectl("delete", "pv", f.NS+"-"+node.Name, "--wait=false") })
		f.Kubectl("wait", "--for=jsonpath={.status.phase}=Bound", "--timeout=90s", "pvc/"+node.Name)
		app := labtest.Shell("app", steadyScript)
		app.Resources.Limits = v1.ResourceList{v1.ResourceCPU: resource.MustParse("100m"), v1.ResourceMemory: resource.MustParse("512Mi")}
		app.ReadinessProbe = &v1.Probe{ProbeHandler: v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{Port: intstr.FromInt32(8080)}}, PeriodSeconds: 2, TimeoutSeconds: 30}
		app.VolumeMounts = []v1.VolumeMount{{Name: "memory", MountPath: "/memory"}, {Name: "scratch", MountPath: "/scratch"}, {Name: "claimed", MountPath: "/claimed"}}
		pod := labtest.NewPod(node.Name, node, app)
		pod.Spec.Volumes = []v1.Volume{
			{Name: "memory", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumMemory}}},
			{Name: "scratch", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}},
			{Name: "claimed", VolumeSource: v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: node.Name}}},
		}
		f.Create(pod)
	}
	for _, node := range nodes {
		pod := f.Await(node.Name, "is Ready", labtest.IsReady)
		sent, err := f.fetch(node, "http://"+pod.Status.PodIP+":8080/sent")
		f.Must(err)
		f.Must(labtest.Want(len(sent) == sentOver, "pod %s sent %d bytes, want %d", pod.Name, len(sent), sentOver))
	}
}

func (f fixture) fetch(from *lab.Node, url string) ([]byte, error) {
	request, err := http.NewRequestWithContext(f.Ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	client := from.HTTP(nil)
	client.Timeout = f.WaitTimeout
	reply, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	defer func() { _ = reply.Body.Close() }()
	return io.ReadAll(reply.Body)
}

// get reads one of the kubelet's routes, or for "proxy" the proxy's metrics.
func (f fixture) get(node *lab.Node, route string) []byte {
	f.Helper()
	var text []byte
	f.Eventually(route+" of "+node.Name, func() (err error) {
		if route == "proxy" {
			text, err = f.fetch(node, "http://127.0.0.1:10249/metrics")
		} else if text, err = f.Client.CoreV1().RESTClient().Get().RequestURI("/api/v1/nodes/" + node.Name + "/proxy/" + route).DoRaw(f.Ctx); err != nil {
			err = fmt.Errorf("%w: %s", err, text)
		}
		return err
	})
	return text
}

// A sample is one line of a scrape.
type sample struct {
	labels map[string]string
	value  float64
	at     time.Time
}

// A scrape has the samples of each name.
type scrape map[string][]sample

var (
	sampleLine = regexp.MustCompile(`^([\w:]+)(?:\{(.*)\})? (\S+)(?: (-?\d+))?$`)
	labelPair  = regexp.MustCompile(`(\w+)="((?:[^"\\]|\\.)*)"`)
)

func (f fixture) scrape(node *lab.Node, route string) scrape {
	f.Helper()
	all := scrape{}
	for line := range strings.Lines(string(f.get(node, route))) {
		if strings.HasPrefix(line, "#") {
			continue
		}
		parts := sampleLine.FindStringSubmatch(strings.TrimSpace(line))
		f.Must(labtest.Want(parts != nil, "%s of %s has the line %q", route, node.Name, line))
		value, err := strconv.ParseFloat(parts[3], 64)
		f.Must(err)
		millis, _ := strconv.ParseInt(parts[4], 10, 64) // Most have no time.
		s := sample{map[string]string{}, value, time.UnixMilli(millis)}
		for _, pair := range labelPair.FindAllStringSubmatch(parts[2], -1) {
			s.labels[pair[1]] = pair[2]
		}
		all[parts[1]] = append(all[parts[1]], s)
	}
	return all
}

// find returns the first sample with these labels and values, which alternate, or the zero sample.
func (s scrape) find(name string, labels ...string) sample {
samples:
	for _, sample := range s[name] {
		for i := 0; i < len(labels); i += 2 {
			if sample.labels[labels[i]] != labels[i+1] {
				continue samples
			}
		}
		return sample
	}
	return sample{}
}

// figures returns what a node says of its steady pod. One that it lacks is zero.
func (f fixture) figures(node *lab.Node) map[string]float64 {
	f.Helper()
	var summary statsapi.Summary
	f.Must(json.Unmarshal(f.get(node, "stats/summary"), &summary))
	all := map[string]float64{}
	set := func(name string, figure *uint64) {
		if figure != nil {
			all[name] = float64(*figure)
		}
	}
	used := func(name string, fs *statsapi.FsStats) {
		if fs != nil {
			set(name, fs.UsedBytes)
		}
	}
	used("node: file system", summary.Node.Fs)
	for _, pod := range summary.Pods {
		if pod.PodRef.Namespace != f.NS || len(pod.Containers) != 1 || pod.Memory == nil || pod.Containers[0].Memory == nil || pod.Network == nil {
			continue
		}
		set("summary: pod's memory", pod.Memory.WorkingSetBytes)
		set("summary: memory", pod.Containers[0].Memory.WorkingSetBytes)
		set("summary: memory left", pod.Containers[0].Memory.AvailableBytes)
		set("summary: sent", pod.Network.TxBytes)
		used("summary: layer", pod.Containers[0].Rootfs)
		used("summary: log", pod.Containers[0].Logs)
		used("summary: ephemeral storage", pod.EphemeralStorage)
		for _, volume := range pod.VolumeStats {
			used("summary: volume "+volume.Name, &volume.FsStats)
		}
	}
	app, cadvisor := []string{"namespace", f.NS, "container", "app"}, f.scrape(node, "metrics/cadvisor")
	all["resource: memory"] = f.scrape(node, "metrics/resource").find("container_memory_working_set_bytes", app...).value
	all["cadvisor: memory"] = cadvisor.find("container_memory_working_set_bytes", app...).value
	all["cadvisor: quota"] = cadvisor.find("container_spec_cpu_quota", app...).value
	sandbox := []string{"image", lab.Pause}
	if cluster.Runtime == lab.CRIO {
		sandbox = []string{"container", "POD"}
	}
	all["cadvisor: sent"] = cadvisor.find("container_network_transmit_bytes_total", append(sandbox, "namespace", f.NS, "interface", "eth0")...).value
	all["metrics: claim's size"] = f.scrape(node, "metrics").find("kubelet_volume_stats_capacity_bytes", "namespace", f.NS).value
	return all
}

// cpu returns the cores that a node says its steady pod uses, over ten seconds or more.
func (f fixture) cpu(node *lab.Node) float64 {
	f.Helper()
	var first, last sample
	f.Eventually("two CPU readings from "+node.Name, func() error {
		time.Sleep(time.Second)
		if last = f.scrape(node, "metrics/resource").find("container_cpu_usage_seconds_total", "namespace", f.NS, "container", "app"); first.value == 0 {
			first = last
		}
		return labtest.Want(last.at.Sub(first.at) >= 10*time.Second, "they are %+v and %+v", first, last)
	})
	return (last.value - first.value) / last.at.Sub(first.at).Seconds()
}

func near(name string, got, want float64) error {
	return labtest.Want(want > 0 && got >= 0.9*want && got <= 1.1*want, "%s is %g, want %g within a tenth", name, got, want)
}
