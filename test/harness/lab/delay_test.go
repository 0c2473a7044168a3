package lab_test

import (
	"context"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"keelson/test/harness/lab"
	"keelson/test/harness/lab/sandbox"
)

// A busy machine can make any one call slow, so an upper bound is on the quickest of several.
func testDelay(t *testing.T, c *lab.Cluster) {
	const roundTrip = 200 * time.Millisecond
	ctx, node := t.Context(), c.Nodes[0]
	var dials atomic.Int32
	config := rest.CopyConfig(c.Config)
	config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		dials.Add(1)
		return node.Dial(ctx, network, address)
	}
	client, err := kubernetes.NewForConfig(config)
	must(t, err)
	timed := func(call func() error) time.Duration {
		began := time.Now()
		must(t, call())
		return time.Since(began)
	}
	quick := func(what string, limit time.Duration, call func() error) {
		for range 30 {
			if timed(call) < limit {
				return
			}
		}
		t.Errorf("%s never took less than %s", what, limit)
	}
	ping := func() error { return client.RESTClient().Get().AbsPath("/version").Do(ctx).Error() }
	large := &v1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "large"}, Data: map[string]string{"key": strings.Repeat("x", 1e6)}}

	must(t, ping())
	must(t, node.Delay(ctx, roundTrip))
	for range 3 {
		if took := timed(ping); took < roundTrip {
			t.Errorf("a request took %s", took)
		}
	}
	quick("a request", 2*roundTrip, ping)
	quick("a megabyte each way", 10*roundTrip, func() error {
		_, err := client.CoreV1().ConfigMaps("kube-system").Create(ctx, large, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		return err
	})
	quick("a connection to the registry", roundTrip, func() error {
		conn, err := node.Dial(ctx, "tcp", fmt.Sprint(c.Hub.IP, ":", sandbox.RegistryPort))
		if err != nil {
			return err
		}
		return conn.Close()
	})
	quick("a request from the hub", roundTrip, func() error { return c.Client.RESTClient().Get().AbsPath("/version").Do(ctx).Error() })
	must(t, node.Delay(ctx, 0))
	quick("a request after the delay", roundTrip, ping)
	if dials.Load() != 1 {
		t.Errorf("the node connected %d times", dials.Load())
	}
}
