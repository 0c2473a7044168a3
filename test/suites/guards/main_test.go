// Package guards gives Keelson bad input, as pods, files and requests, and checks that each guard holds.
//
// The tests need root and bin/keelson. They start a lab of one node, or use the
// running one that KEELSON_TEST_LAB names.
package guards

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// Set once, before any test runs.
var (
	cluster *lab.Cluster
	node    *lab.Node
	keelson string
)

func TestMain(m *testing.M) {
	labtest.Main(m, lab.Options{Name: "guards", Nodes: []lab.Agent{{Kind: lab.Keelson}}}, func(c *lab.Cluster) (err error) {
		cluster, node = c, c.Nodes[0]
		keelson, err = labtest.Program()
		return err
	})
}

type fixture struct {
	*labtest.Fixture
	// dir is the test's own folder on the node.
	dir string
}

// parallel begins a test that disturbs nothing outside its namespace.
func parallel(t *testing.T) *fixture {
	t.Parallel()
	return serial(t)
}

func serial(t *testing.T) *fixture {
	f := &fixture{Fixture: labtest.Begin(t, cluster)}
	f.dir = "/var/lib/guards-test/" + f.NS
	f.On(node, "mkdir -p "+f.dir+"/shared")
	return f
}

// put writes a file in the test's folder, and returns its path on the node.
func (f *fixture) put(name, text string) string {
	f.Helper()
	f.Must(node.WriteFile(f.Ctx, f.dir+"/"+name, text, 0o644))
	return f.dir + "/" + name
}

// onCue is a script for a pod that has the shared folder. It waits for cue.
const onCue = "until [ -e /shared/cue ]; do sleep 0.2; done; "

func (f *fixture) cue() { f.put("shared/cue", "") }

// once describes a pod that runs a script one time, with the test's shared folder at /shared.
func (f *fixture) once(name, script string) *v1.Pod {
	app := labtest.Shell("app", script)
	app.VolumeMounts = []v1.VolumeMount{{Name: "shared", MountPath: "/shared"}}
	pod := labtest.NewPod(name, node, app)
	pod.Spec.RestartPolicy = v1.RestartPolicyNever
	pod.Spec.Volumes = []v1.Volume{{Name: "shared", VolumeSource: v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: f.dir + "/shared"}}}}
	return pod
}

// awaitRefusal waits until the container app of a pod has not run, for a cause that holds text.
func (f *fixture) awaitRefusal(pod, text string) {
	f.Helper()
	f.Eventually(fmt.Sprintf("pod %s to be held back over %q", pod, text), func() error {
		state := labtest.StatusOf(f.Get(pod), "app").State
		if state.Running != nil || state.Terminated != nil {
			f.Fatalf("pod %s was run", pod)
		}
		return labtest.Want(state.Waiting != nil && strings.Contains(state.Waiting.Message, text), "it waits with %v", state.Waiting)
	})
}

// awaitLog waits for a line of the agent's log that holds both texts.
func (f *fixture) awaitLog(file, cause string) {
	f.Helper()
	f.Eventually(fmt.Sprintf("the log to name %s and %q", file, cause), func() error {
		for line := range strings.Lines(labtest.AgentLog(node)) {
			if strings.Contains(line, file) && strings.Contains(line, cause) {
				return nil
			}
		}
		return errors.New("no line does")
	})
}

// proxied returns the node's reply to an administrator, whatever its status.
func (f *fixture) proxied(path string) (string, error) {
	body, err := f.Client.CoreV1().RESTClient().Get().AbsPath("/api/v1/nodes", node.Name, "proxy", path).DoRaw(f.Ctx)
	return string(body), err
}

// ask makes a request from the node itself. token may be empty.
func (f *fixture) ask(method, url, token string) (status int, body string, err error) {
	ctx, cancel := context.WithTimeout(f.Ctx, labtest.WaitTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, method, url, nil)
	if err != nil {
		return 0, "", err
	}
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	// The node signs its own serving certificate, so there is nothing to check it against.
	reply, err := node.HTTP(&tls.Config{InsecureSkipVerify: true}).Do(request)
	if err != nil {
		return 0, "", err
	}
	text, err := io.ReadAll(reply.Body)
	return reply.StatusCode, string(text), errors.Join(err, reply.Body.Close())
}
