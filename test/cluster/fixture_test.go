package cluster

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
)

const (
	// patience limits every wait. Only a failing test uses it up.
	patience = 90 * time.Second
	poll     = 200 * time.Millisecond
)

// A fixture is one test's namespace. Its methods end the test on any error.
type fixture struct {
	*testing.T
	// ctx outlives the test's body, so that cleanups can use it.
	ctx  context.Context
	ns   string
	pods corev1.PodInterface
	// explained is set once a failure has been described.
	explained bool
}

// parallel begins a test that disturbs nothing outside its namespace.
func parallel(t *testing.T) *fixture {
	t.Parallel()
	return serial(t)
}

// serial begins a test that has the cluster to itself: go test holds the
// parallel ones back until all others have ended.
func serial(t *testing.T) *fixture {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), 5*patience)
	t.Cleanup(cancel)
	f := &fixture{T: t, ctx: ctx}
	ns, err := client.CoreV1().Namespaces().Create(ctx, &v1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: "test-"}}, metav1.CreateOptions{})
	f.must(err)
	f.ns, f.pods = ns.Name, client.CoreV1().Pods(ns.Name)
	f.Cleanup(f.tearDown)
	f.eventually("the namespace's account and root certificate", func() error {
		if _, err := client.CoreV1().ServiceAccounts(f.ns).Get(ctx, "default", metav1.GetOptions{}); err != nil {
			return err
		}
		_, err := client.CoreV1().ConfigMaps(f.ns).Get(ctx, "kube-root-ca.crt", metav1.GetOptions{})
		return err
	})
	return f
}

// Cleanup is the usual one, but a failure is described before anything is undone.
func (f *fixture) Cleanup(undo func()) {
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
func (f *fixture) tearDown() {
	f.must(client.CoreV1().Namespaces().Delete(f.ctx, f.ns, metav1.DeleteOptions{}))
	if f.Failed() {
		f.must(f.pods.DeleteCollection(f.ctx, *metav1.NewDeleteOptions(0), metav1.ListOptions{}))
		return
	}
	f.must(f.pods.DeleteCollection(f.ctx, *metav1.NewDeleteOptions(1), metav1.ListOptions{}))
	f.eventually("the test's pods to go", func() error {
		left := f.list()
		return want(len(left) == 0, "%d are left", len(left))
	})
}

func (f *fixture) must(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

// want turns a condition into the error that eventually and throughout expect.
func want(ok bool, format string, args ...any) error {
	if ok {
		return nil
	}
	return fmt.Errorf(format, args...)
}

// eventually waits until check returns nil.
func (f *fixture) eventually(what string, check func() error) {
	f.Helper()
	for end := time.Now().Add(patience); ; time.Sleep(poll) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(end) {
			f.Fatalf("waited %v for %s: %v", patience, what, err)
		}
	}
}

// throughout watches for something that must not happen. A slow machine can
// make it miss a fault, but cannot make it fail.
func (f *fixture) throughout(span time.Duration, check func() error) {
	f.Helper()
	for end := time.Now().Add(span); time.Now().Before(end); time.Sleep(poll) {
		f.must(check())
	}
	f.must(check())
}

// awaitEvent waits for an event about a pod whose message holds text.
func (f *fixture) awaitEvent(pod, reason, text string) (found v1.Event) {
	f.Helper()
	f.eventually(fmt.Sprintf("a %s event of pod %s that says %q", reason, pod, text), func() error {
		events := f.events("involvedObject.name=" + pod + ",reason=" + reason)
		for _, found = range events {
			if strings.Contains(found.Message, text) {
				return nil
			}
		}
		return fmt.Errorf("none of the %d with that reason does", len(events))
	})
	return found
}

func (f *fixture) events(fieldSelector string) []v1.Event {
	f.Helper()
	events, err := client.CoreV1().Events(f.ns).List(f.ctx, metav1.ListOptions{FieldSelector: fieldSelector})
	f.must(err)
	return events.Items
}
