// Package pressure runs nodes out of memory, disk, inodes and PIDs. Each node is
// confined to a small share of the host, and serves one test at a time.
package pressure

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

const (
	mi = 1 << 20
	// memoryLine is how much of its memory a node may use.
	memoryLine = 512 * mi
	// The thresholds are far from the limits, so that a slow host cannot bring the kernel in first.
	usual = `
evictionHard: {memory.available: 1536Mi, nodefs.available: 200Mi, nodefs.inodesFree: "12000", pid.available: "600"}
evictionPressureTransitionPeriod: 10s
imageMinimumGCAge: 1s
`
)

// Set once, before any test runs.
var (
	cluster *lab.Cluster
	free    chan *lab.Node
)

func TestMain(m *testing.M) {
	labtest.Main(m, lab.Options{Name: "pressure", Nodes: make([]lab.Agent, 3)}, func(c *lab.Cluster) error {
		cluster, free = c, make(chan *lab.Node, len(c.Nodes))
		for _, node := range c.Nodes {
			if err := node.Confine(context.Background(), lab.Limits{Memory: 2048 * mi, Disk: 512 * mi, Inodes: 20000, PIDs: 1000}); err != nil {
				return err
			}
			free <- node
		}
		return nil
	})
}

// A fixture has a node to itself, with two pods that must come to no harm.
type fixture struct {
	*labtest.Fixture
	node       *lab.Node
	bystanders []*v1.Pod
}

func begin(t *testing.T, config string) *fixture {
	t.Parallel()
	node := <-free
	t.Cleanup(func() {
		if err := node.Kill(context.Background()); err != nil {
			t.Error(err)
		}
		free <- node
	})
	f := &fixture{Fixture: labtest.Begin(t, cluster), node: node}
	f.Cleanup(func() {
		if f.Failed() {
			out, err := node.Run(f.Ctx, "sh", "-c", "df -k /var/lib/kubelet; df -i /var/lib/kubelet; cat /proc/loadavg")
			used, unread := node.WorkingSet()
			f.Logf("%s has a working set of %d MiB (%v), and (%v):\n%s", node.Name, used/mi, unread, err, out)
		}
	})
	f.start(config)
	f.Must(node.WaitReady(f.Ctx))
	for _, condition := range []v1.NodeConditionType{v1.NodeMemoryPressure, v1.NodeDiskPressure, v1.NodePIDPressure} {
		f.awaitCondition(condition, v1.ConditionFalse)
	}
	guaranteed := f.pod("guaranteed", labtest.Idle)
	guaranteed.Spec.Containers[0].Resources.Limits = v1.ResourceList{v1.ResourceCPU: resource.MustParse("250m"), v1.ResourceMemory: resource.MustParse("64Mi")}
	f.Create(guaranteed)
	f.bystanders = []*v1.Pod{f.Start(f.pod("best-effort", labtest.Idle)), f.Await(guaranteed.Name, "is Ready", labtest.IsReady)}
	return f
}

func (f *fixture) start(config string) {
	f.Helper()
	f.Must(f.node.Start(f.Ctx, lab.Agent{Kind: lab.Keelson, Config: config, NoProxy: true}))
}

// pod has an emptyDir at /scratch.
func (f *fixture) pod(name, script string) *v1.Pod {
	pod := labtest.NewPod(name, f.node, labtest.Shell("app", script))
	pod.Spec.Volumes = []v1.Volume{{Name: "scratch", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}}}
	pod.Spec.Containers[0].VolumeMounts = []v1.VolumeMount{{Name: "scratch", MountPath: "/scratch"}}
	return pod
}

// then makes a script that stays up after its work, and fails if that does.
func then(work string) string { return fmt.Sprintf("(%s) || exit 1; %s", work, labtest.Idle) }

// hold is a script that allocates so many MiB, and keeps them.
func hold(mebibytes int) string {
	return fmt.Sprintf("dd if=/dev/zero bs=%dM count=1 | sleep 3600 & %s", mebibytes, labtest.Idle)
}

func (f *fixture) stored() *v1.Node {
	f.Helper()
	node, err := f.Client.CoreV1().Nodes().Get(f.Ctx, f.node.Name, metav1.GetOptions{})
	f.Must(err)
	return node
}

func (f *fixture) hasCondition(kind v1.NodeConditionType, status v1.ConditionStatus) error {
	conditions := f.stored().Status.Conditions
	return labtest.Want(slices.ContainsFunc(conditions, func(c v1.NodeCondition) bool { return c.Type == kind && c.Status == status }),
		"%s of %s is not %s: %v", kind, f.node.Name, status, conditions)
}

func (f *fixture) awaitCondition(kind v1.NodeConditionType, status v1.ConditionStatus) {
	f.Helper()
	f.Eventually("a condition", func() error { return f.hasCondition(kind, status) })
}

// awaitEviction waits until a pod is evicted with a message that has all the fragments.
func (f *fixture) awaitEviction(name string, fragments ...string) *v1.Pod {
	f.Helper()
	pod := f.AwaitEnd(name, v1.PodFailed)
	for _, fragment := range fragments {
		if pod.Status.Reason != "Evicted" || !strings.Contains(pod.Status.Message, fragment) {
			f.Fatalf("pod %s failed with %s %q, want Evicted and %q", name, pod.Status.Reason, pod.Status.Message, fragment)
		}
	}
	return pod
}

// assertSpared checks the bystanders, and these pods too.
func (f *fixture) assertSpared(pods ...*v1.Pod) {
	f.Helper()
	for _, pod := range slices.Concat(f.bystanders, pods) {
		f.AssertUndisturbed(pod)
	}
}
