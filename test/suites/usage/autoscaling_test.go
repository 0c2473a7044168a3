package usage

import (
	_ "embed"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/lab/registry"
	"keelson/test/harness/labtest"
)

//go:embed testdata/autoscaling.yaml
var autoscaling string

func TestMetricsServerFeedsTopAndTheAutoscaler(t *testing.T) {
	if testing.Short() {
		t.Skip("builds metrics-server, and waits for the autoscaler")
	}
	f, node := begin(t), cluster.Nodes[0]
	program, err := cluster.Cache.Addon(f.Ctx, "metrics-server", "sigs.k8s.io/metrics-server/cmd/metrics-server", "v0.8.1")
	f.Must(err)
	_, err = cluster.PushImage("metrics-server:lab", registry.Config{}, registry.Layer{"metrics-server": {Source: program}})
	f.Must(err)
	f.On(node, fmt.Sprintf("mkdir -p /mnt/%[1]s && touch /mnt/%[1]s/on", f.NS))
	f.Cleanup(func() {
		// An APIService without a server keeps every namespace from being deleted.
		f.Kubectl("delete", "--ignore-not-found", "apiservice/v1beta1.metrics.k8s.io", "clusterrole/"+f.NS, "clusterrolebinding/"+f.NS)
		if t.Failed() {
			t.Log(f.Kubectl("describe", "hpa"), f.Logs("metrics-server", v1.PodLogOptions{TailLines: new(int64(40))}))
		}
	})
	f.Must(cluster.Apply(f.Ctx, strings.NewReplacer("NAMESPACE", f.NS, "BUSYBOX", lab.Busybox).Replace(autoscaling)))
	f.Await("metrics-server", "is Ready", labtest.IsReady)

	top := func(least, most int, args ...string) func() error {
		return func() error {
			time.Sleep(2 * time.Second)
			out, err := cluster.Kubectl(f.Ctx, slices.Concat([]string{"top"}, args, []string{"--no-headers", "--namespace", f.NS})...)
			if err != nil {
				return err
			}
			var name string
			var millicores int
			_, err = fmt.Sscanf(out, "%s %dm", &name, &millicores)
			return labtest.Want(err == nil && millicores >= least && millicores <= most, "it printed %q, want %dm to %dm", out, least, most)
		}
	}
	f.Eventually("kubectl top to show the load", top(80, 120, "pod", "--selector=app=load"))
	f.Eventually("kubectl top to show the node", top(80, 1_000_000, "node", node.Name))

	scaledTo := func(replicas int32) func() error {
		return func() error {
			d, err := f.Client.AppsV1().Deployments(f.NS).Get(f.Ctx, "load", metav1.GetOptions{})
			if err != nil {
				return err
			}
			return labtest.Want(*d.Spec.Replicas == replicas && d.Status.ReadyReplicas == replicas, "it has %d ready of %d", d.Status.ReadyReplicas, *d.Spec.Replicas)
		}
	}
	f.Eventually("the loaded Deployment to grow", scaledTo(2))
	f.On(node, "rm /mnt/"+f.NS+"/on")
	f.Eventually("the idle Deployment to shrink", scaledTo(1))
}
