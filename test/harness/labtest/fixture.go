package labtest

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"keelson/test/harness/lab"
)

const (
	// WaitTimeout is the usual limit of a wait. Only a failing test uses it up.
	WaitTimeout = 90 * time.Second
	Poll        = 200 * time.Millisecond
)

// A Fixture is one test's namespace in a cluster. Its methods end the test on any error.
type Fixture struct {
	*testing.T
	// Ctx outlives the test's body, so that cleanups can use it.
	Ctx     context.Context
	Cluster *lab.Cluster
	Client  *kubernetes.Clientset
	NS      string
	Pods    corev1.PodInterface
	// WaitTimeout limits each wait of this test.
	WaitTimeout time.Duration
	// originalAgents holds the agent that each node had before the test stopped it.
	originalAgents map[*lab.Node]lab.Agent
	// explained is set once a failure has been described.
	explained bool
}

// Begin gives a test a namespace of its own, which is removed when it ends.
func Begin(t *testing.T, cluster *lab.Cluster) *Fixture {
	t.Helper()
	ctx, cancel := context.WithCancel(context.Background())
	if end, limited := t.Deadline(); limited {
		// So that a call which hangs fails its own test, with an explanation.
		time.AfterFunc(time.Until(end)-10*time.Second, cancel)
	}
	t.Cleanup(cancel)
	f := &Fixture{T: t, Ctx: ctx, Cluster: cluster, Client: cluster.Client, WaitTimeout: WaitTimeout, originalAgents: map[*lab.Node]lab.Agent{}}
	core := f.Client.CoreV1()
	ns, err := core.Namespaces().Create(ctx, &v1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: "test-"}}, metav1.CreateOptions{})
	f.Must(err)
	f.NS, f.Pods = ns.Name, core.Pods(ns.Name)
	f.Cleanup(f.tearDown)
	f.Eventually("the namespace's account and root certificate", func() error {
		if _, err := core.ServiceAccounts(f.NS).Get(ctx, "default", metav1.GetOptions{}); err != nil {
			return err
		}
		_, err := core.ConfigMaps(f.NS).Get(ctx, "kube-root-ca.crt", metav1.GetOptions{})
		return err
	})
	return f
}

// Cleanup is the usual one, but a failure is described before anything is undone.
func (f *Fixture) Cleanup(undo func()) {
	describe := func() {
		if f.Failed() && !f.explained {
			f.explained = true
			f.explain()
		}
	}
	f.T.Cleanup(func() {
		describe()
		defer describe()
		undo()
	})
}

// tearDown waits for the pods to go, so that the next test finds their resources free.
func (f *Fixture) tearDown() {
	f.Must(f.Client.CoreV1().Namespaces().Delete(f.Ctx, f.NS, metav1.DeleteOptions{}))
	if f.Failed() {
		f.Must(f.Pods.DeleteCollection(f.Ctx, *metav1.NewDeleteOptions(0), metav1.ListOptions{}))
		return
	}
	f.Must(f.Pods.DeleteCollection(f.Ctx, *metav1.NewDeleteOptions(1), metav1.ListOptions{}))
	f.Eventually("the test's pods to go", func() error {
		left := f.List()
		return Want(len(left) == 0, "%d are left", len(left))
	})
}

func (f *Fixture) Must(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

// Want turns a condition into the error that Eventually and Throughout expect.
func Want(ok bool, format string, args ...any) error {
	if ok {
		return nil
	}
	return fmt.Errorf(format, args...)
}

// Sleep waits for d, or returns the error of ctx if that ends first.
func Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Eventually waits until check returns nil.
func (f *Fixture) Eventually(what string, check func() error) {
	f.Helper()
	for end := time.Now().Add(f.WaitTimeout); ; time.Sleep(Poll) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(end) {
			f.Fatalf("waited %v for %s: %v", f.WaitTimeout, what, err)
		}
	}
}

// Throughout watches for something that must not happen. A slow machine can
// make it miss a fault, but cannot make it fail.
func (f *Fixture) Throughout(span time.Duration, check func() error) {
	f.Helper()
	for end := time.Now().Add(span); time.Now().Before(end); time.Sleep(Poll) {
		f.Must(check())
	}
	f.Must(check())
}

// AwaitEvent waits for an event about a pod whose message holds text.
func (f *Fixture) AwaitEvent(pod, reason, text string) (found v1.Event) {
	f.Helper()
	f.Eventually(fmt.Sprintf("a %s event of pod %s that says %q", reason, pod, text), func() error {
		events := f.Events("involvedObject.name=" + pod + ",reason=" + reason)
		for _, found = range events {
			if strings.Contains(found.Message, text) {
				return nil
			}
		}
		return fmt.Errorf("none of the %d with that reason does", len(events))
	})
	return found
}

func (f *Fixture) Events(fieldSelector string) []v1.Event {
	f.Helper()
	events, err := f.Client.CoreV1().Events(f.NS).List(f.Ctx, metav1.ListOptions{FieldSelector: fieldSelector})
	f.Must(err)
	return events.Items
}
