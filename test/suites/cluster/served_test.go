package cluster

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	v1 "k8s.io/api/core/v1"
	podsapi "k8s.io/kubelet/pkg/apis/pods/v1alpha1"

	"keelson/test/harness/labtest"
)

func TestTheNodeItselfServesKubectlsWebSockets(t *testing.T) {
	f := parallel(t)
	f.since(36)
	pod := f.Start(labtest.NewPod("shell", node1, labtest.Shell("shell", labtest.Idle), echoServer()))
	// kubectl falls back to SPDY if a WebSocket fails, and says so only at this verbosity.
	out, err := cluster.Hub.Run(f.Ctx, "sh", "-c", fmt.Sprintf(`exec 2>&1
		head -c 20000000 /dev/zero | kubectl -v=4 exec -i -n %[1]s -c shell %[2]s -- cat | wc -c
		kubectl -v=4 exec -n %[1]s -c shell %[2]s -- sh -c 'exit 7'; echo "code $?"
		timeout 5 kubectl -v=4 port-forward -n %[1]s --address=127.0.0.1 %[2]s :%[3]d; true`, f.NS, pod.Name, httpPort))
	f.Must(err)
	if !strings.Contains(out, "20000000\n") || !strings.Contains(out, "code 7") || !strings.Contains(out, "Forwarding from") ||
		strings.Contains(strings.ToLower(out), "fallback") {
		t.Errorf("kubectl printed:\n%s", out)
	}
	metrics, err := cluster.Kubectl(f.Ctx, "get", "--raw", "/api/v1/nodes/"+node1.Name+"/proxy/metrics")
	f.Must(err)
	for _, subresource := range []string{"exec", "portforward"} {
		if !strings.Contains(metrics, `kubelet_websocket_streaming_requests_total{subresource="`+subresource) {
			t.Errorf("the node counted no WebSocket for %s", subresource)
		}
	}
}

func TestThePodsAPIFollowsAPodToItsEnd(t *testing.T) {
	f := parallel(t)
	f.since(37)
	conn, err := grpc.NewClient("unix://"+node2.Path("/var/lib/kubelet/pods-api/pods-api.sock"), grpc.WithTransportCredentials(insecure.NewCredentials()))
	f.Must(err)
	defer func() { _ = conn.Close() }()
	created := f.Start(labtest.NewPod("watched", node2, labtest.Shell("app", labtest.Idle)))
	ctx, cancel := context.WithTimeout(f.Ctx, labtest.WaitTimeout)
	defer cancel()
	stream, err := podsapi.NewPodsClient(conn).WatchPods(ctx, &podsapi.WatchPodsRequest{})
	f.Must(err)
	var seen []string
	for deleted := false; !deleted; {
		event, err := stream.Recv()
		f.Must(err)
		var pod v1.Pod
		f.Must(pod.Unmarshal(event.Pod))
		if event.Type == podsapi.EventType_INITIAL_SYNC_COMPLETE {
			f.Delete(created.Name, 30)
		} else if pod.UID == created.UID {
			seen, deleted = append(seen, fmt.Sprint(event.Type, " ", pod.Status.Phase)), event.Type == podsapi.EventType_DELETED
		}
	}
	if got := strings.Join(seen, ", "); seen[0] != "ADDED Running" || !strings.HasSuffix(got, "MODIFIED Succeeded, DELETED Succeeded") {
		t.Errorf("the events were %s", got)
	}
}
