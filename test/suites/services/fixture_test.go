package services

import (
	"context"
	"io"
	"net/http"
	"testing"
	"time"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

const (
	// waitTimeout limits every wait. Only a failing test uses it up.
	waitTimeout = 60 * time.Second
	poll        = 50 * time.Millisecond
)

// A fixture is one test. Its methods end the test on any error.
type fixture struct{ *labtest.Fixture }

// begin uses the default namespace, which spares each test the wait for one of its own.
func begin(t *testing.T) *fixture {
	ctx, cancel := context.WithTimeout(context.Background(), 5*waitTimeout)
	t.Cleanup(cancel)
	f := &fixture{&labtest.Fixture{
		T: t, Ctx: ctx, Cluster: cluster, Client: cluster.Client, NS: namespace, Pods: cluster.Client.CoreV1().Pods(namespace), WaitTimeout: waitTimeout,
	}}
	f.Cleanup(func() {}) // describes a failure, even if there is nothing to undo
	return f
}

// inEachMode runs a test on the node of each mode, side by side.
func inEachMode(t *testing.T, test func(f *fixture, node *lab.Node, mode string)) {
	for i, mode := range modes() {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			test(begin(t), modeNodes()[i], mode)
		})
	}
}

// eventually looks more often than Eventually does, since rules change in milliseconds.
func (f *fixture) eventually(what string, check func() error) {
	f.Helper()
	f.within(waitTimeout, what, check)
}

// within waits until check returns nil, and returns how long that took.
func (f *fixture) within(limit time.Duration, what string, check func() error) time.Duration {
	f.Helper()
	for start := time.Now(); ; time.Sleep(poll) {
		late := time.Since(start) > limit // read first, so that the last look is taken after the limit
		err := check()
		if err == nil {
			return time.Since(start).Round(time.Millisecond)
		}
		if late {
			f.Fatalf("waited %v for %s: %v", limit, what, err)
		}
	}
}

// on runs a command on a node, and returns what it prints.
func (f *fixture) on(node *lab.Node, command ...string) string {
	f.Helper()
	out, err := node.Run(f.Ctx, command...)
	f.Must(err)
	return out
}

// fetch returns the body at a URL, or an error if the status is another.
func fetch(from *lab.Host, url string, status int) (string, error) {
	client := from.HTTP(nil)
	client.Timeout = 15 * time.Second
	response, err := client.Get(url)
	if err != nil {
		return "", err
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		return "", err
	}
	return string(body), labtest.Want(response.StatusCode == status, "%s gave %s, want %s: %s", url, response.Status, http.StatusText(status), body)
}
