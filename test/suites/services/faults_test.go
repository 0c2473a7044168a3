package services

import (
	"errors"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/rand"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
	"keelson/test/harness/traffic"
)

func TestRollingUpdateFailsNoRequest(t *testing.T) {
	f := begin(t)
	const replicas = 2
	name := "web-" + rand.String(5)
	labels := map[string]string{"app": name}
	api := cluster.Client.AppsV1().Deployments(namespace)
	_, err := api.Create(f.Ctx, &appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: appsv1.DeploymentSpec{
			Replicas: new(int32(replicas)), Selector: &metav1.LabelSelector{MatchLabels: labels},
			Template: v1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: peerSpec(modeNodes()[0], "drain")},
		},
	}, metav1.CreateOptions{})
	f.Must(err)
	f.deleteAtEnd(api.Delete, name)
	awaitVersion := func(version string) (pods []*v1.Pod) {
		f.eventually("Ready pods of one version", func() error {
			list, err := f.Pods.List(f.Ctx, metav1.ListOptions{LabelSelector: "app=" + name})
			f.Must(err)
			pods = nil
			for _, pod := range list.Items {
				if pod.Labels["version"] == version && labtest.IsReady(&pod) {
					pods = append(pods, &pod)
				}
			}
			return labtest.Want(len(pods) == replicas && len(list.Items) == replicas, "%d of %d are", len(pods), len(list.Items))
		})
		return pods
	}
	s, before := f.create(service{}, labels), awaitVersion("")
	for _, node := range modeNodes() {
		f.awaitServed(s, node, before...)
	}
	load := f.startLoad(s, modeNodes(), traffic.Fresh)
	load.assertUnbroken("before the update")

	patch := `{"spec":{"template":{"metadata":{"labels":{"version":"2"}}}}}`
	_, err = api.Patch(f.Ctx, name, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
	f.Must(err)
	after := awaitVersion("2")
	load.assertUnbroken("through the update")
	f.Must(load.reaches(after...)())
}

func TestNodeIsNotReadyBeforeItsServiceRules(t *testing.T) {
	f, node := begin(t), spareNode
	backends := f.startBackends(modeNodes()[0])
	s := f.expose(backends...)
	// The proxy half takes a held health port for a kube-proxy that has yet to leave, and waits.
	var holder net.Listener
	f.Must(node.InNetwork(func() (err error) {
		holder, err = net.Listen("tcp4", ":10256")
		return err
	}))
	defer func() { _ = holder.Close() }()
	f.deleteAtEnd(cluster.Client.CoreV1().Nodes().Delete, node.Name)
	f.Must(node.Start(f.Ctx, agentIn("iptables")))
	f.Cleanup(func() {
		f.Must(node.Stop(f.Ctx))
		f.on(node, keelson, "cleanup")
	})
	readiness := func() (v1.NodeCondition, error) {
		object, err := cluster.Client.CoreV1().Nodes().Get(f.Ctx, node.Name, metav1.GetOptions{})
		if err != nil {
			return v1.NodeCondition{}, err
		}
		i := slices.IndexFunc(object.Status.Conditions, func(c v1.NodeCondition) bool { return c.Type == v1.NodeReady })
		if i < 0 {
			return v1.NodeCondition{}, errors.New("it has no Ready condition")
		}
		return object.Status.Conditions[i], nil
	}

	f.eventually("the node to say what it waits for", func() error {
		ready, err := readiness()
		f.Must(labtest.Want(ready.Status != v1.ConditionTrue, "the node is Ready without Service rules"))
		return errors.Join(err, labtest.Want(strings.Contains(ready.Message, "Service rules"), "it says %q", ready.Message))
	})
	f.Must(f.hasOnly(node)())

	f.Must(holder.Close())
	f.eventually("the node to be Ready", func() error {
		ready, err := readiness()
		return errors.Join(err, labtest.Want(ready.Status == v1.ConditionTrue, "it says %q", ready.Message))
	})
	f.Must(f.answers(s, node, backends...)()) // with no second try
}

// udpLimit is ten times what a node owes, for a busy machine's sake. A client that keeps sending keeps
// its stale conntrack entry for good, so no limit lets that fault through.
const udpLimit = 10 * time.Second

func TestUDPClientFollowsAReplacedBackend(t *testing.T) {
	f := begin(t)
	// The first backend keeps answering, so nothing but the proxy can move the clients.
	backends := f.startBackends(modeNodes()[0], modeNodes()[1])
	s := f.expose(backends[0])
	load := f.startLoad(s, modeNodes(), traffic.UDP)
	f.eventually("replies from the first backend", load.reaches(backends[0]))

	f.point(s, backends[1])
	f.Log("all clients moved within", f.within(udpLimit, "replies from the second backend", load.reaches(backends[1])))
}

func TestUDPClientThatStartsEarlyGetsThrough(t *testing.T) {
	f := begin(t)
	backends := f.startBackends(modeNodes()[0])
	// The clients start even before the Service, which leaves conntrack entries that lead nowhere.
	// The API server hands out such low addresses and ports last.
	s := service{clusterIP: "10.96.0.53", nodePort: 30053}
	load := f.startLoad(s, modeNodes(), traffic.UDP)
	awaitFailures := func(when string) {
		before := load.tallies()
		f.eventually("failures "+when, load.each(func(stream string, tally traffic.Tally) bool {
			return tally.Replies == 0 && tally.Failures > before[stream].Failures+1
		}))
	}
	awaitFailures("before there is a Service")
	s = f.create(s, nil)
	awaitFailures("before there is an endpoint")

	f.point(s, backends...)
	f.Log("all clients got through within", f.within(udpLimit, "replies", load.reaches(backends...)))
}

func TestFlushedRulesComeBack(t *testing.T) {
	inEachMode(t, func(f *fixture, node *lab.Node, mode string) {
		f.restoreAfterFailure(node, mode)
		backends := f.startBackends(node)
		s := f.expose(backends...)
		f.awaitServed(s, node, backends...)

		reloads := []string{"nft flush ruleset", "nft flush table inet keelson"}
		if mode == "iptables" {
			reloads[1] = "iptables -w -t nat -F && iptables -w -F"
		}
		for _, reload := range reloads {
			f.on(node, "sh", "-c", reload)
			// Less than the 30 s of a periodic sync.
			f.Logf("served again %v after %q", f.within(25*time.Second, "the Service after "+reload, f.answers(s, node, backends...)), reload)
			f.awaitMode(node, mode)
		}
	})
}
