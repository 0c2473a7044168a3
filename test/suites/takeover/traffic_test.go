package takeover

import (
	"context"
	"fmt"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
	"keelson/test/harness/traffic"
)

// A load is steady traffic to two Services with a backend on each node: to the cluster IP
// of one from a pod on each node, and to the node port of the other from outside.
type load struct {
	labtest.Load
	f fixture
}

// startPeers starts a pod on each node. They have no probes, so stock has no cause to call them unready.
func (f fixture) startPeers(group string, args ...string) (pods []*v1.Pod) {
	f.Helper()
	for _, on := range cluster.Nodes {
		pod := labtest.NewPod(group+"-"+on.Name, on, v1.Container{Name: "app", Image: "registry.lab/" + labtest.PeerImage, Args: args})
		pod.Labels = map[string]string{"group": group}
		pod = f.Start(pod)
		f.Eventually("pod "+pod.Name+" to listen", func() error {
			conn, err := cluster.Hub.Dial(f.Ctx, "tcp", fmt.Sprint(pod.Status.PodIP, ":", labtest.PeerPort))
			if err != nil {
				return err
			}
			return conn.Close()
		})
		pods = append(pods, pod)
	}
	return pods
}

func (f fixture) expose(name string, kind v1.ServiceType) *v1.Service {
	f.Helper()
	service, err := f.Client.CoreV1().Services(f.NS).Create(f.Ctx, &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       v1.ServiceSpec{Type: kind, Selector: map[string]string{"group": "first"}, Ports: []v1.ServicePort{{Port: 80, TargetPort: intstr.FromInt32(labtest.PeerPort)}}},
	}, metav1.CreateOptions{})
	f.Must(err)
	return service
}

func (f fixture) startLoad() *load {
	f.Helper()
	f.startPeers("first", "serve")
	inner := f.expose("inner", v1.ServiceTypeClusterIP).Spec.ClusterIP + ":80"
	nodePort := f.expose("outer", v1.ServiceTypeNodePort).Spec.Ports[0].NodePort
	outer := func(on *lab.Node) string { return fmt.Sprint(on.IP, ":", nodePort) }
	for _, on := range cluster.Nodes {
		f.awaitBothBackends(on.Dial, inner)
		f.awaitBothBackends(cluster.Hub.Dial, outer(on))
	}
	l := &load{f: f}
	l.Pods = f.startPeers("client", "load", inner, string(traffic.Fresh), string(traffic.Held))
	ctx, stop := context.WithCancel(f.Ctx)
	f.Cleanup(stop)
	for _, on := range cluster.Nodes {
		l.Outside.Start(ctx, cluster.Hub.Dial, traffic.Fresh, outer(on))
		l.Outside.Start(ctx, cluster.Hub.Dial, traffic.Held, outer(on))
	}
	return l
}

func (f fixture) awaitBothBackends(dial traffic.Dial, address string) {
	f.Helper()
	answered := map[string]bool{}
	f.Eventually("both backends to answer at "+address, func() error {
		name, err := traffic.Ask(f.Ctx, dial, address)
		if err == nil {
			answered[name] = true
		}
		return labtest.Want(len(answered) == 2, "only %v did (error: %v)", answered, err)
	})
}

// moveTo gives both Services new backends, and waits until every new connection reaches those.
func (l *load) moveTo(group string) []*v1.Pod {
	f := l.f
	f.Helper()
	pods := f.startPeers(group, "serve")
	for _, name := range []string{"inner", "outer"} {
		patch := fmt.Appendf(nil, `{"spec": {"selector": {"group": %q}}}`, group)
		_, err := f.Client.CoreV1().Services(f.NS).Patch(f.Ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
		f.Must(err)
	}
	f.Eventually("traffic to reach the backends "+group, func() error {
		for stream, tally := range f.Tallies(&l.Load) {
			if strings.HasPrefix(stream, string(traffic.Fresh)) && !strings.HasPrefix(tally.Last, group) {
				return fmt.Errorf("%s: %+v", stream, tally)
			}
		}
		return nil
	})
	return pods
}
