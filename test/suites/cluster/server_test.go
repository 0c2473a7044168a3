package cluster

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/labtest"
)

func TestExecCarriesInputOutputAndExitCode(t *testing.T) {
	f := parallel(t)
	pod := f.Start(labtest.NewPod("shell", node1, labtest.Shell("app", labtest.Idle)))

	for _, websockets := range []string{"true", "false"} {
		out, err := cluster.Hub.RunWithInput(f.Ctx, "hello\n", "env", "KUBECTL_REMOTE_COMMAND_WEBSOCKETS="+websockets,
			"kubectl", "exec", "-i", "-n", f.NS, pod.Name, "--", "sh", "-c", "tr a-z A-Z; echo $((6 * 7))-on-stderr >&2; exit 7")
		exit, exited := errors.AsType[*exec.ExitError](err)
		if out != "HELLO\n" || !exited || exit.ExitCode() != 7 || !strings.Contains(err.Error(), "42-on-stderr") {
			t.Errorf("with WebSockets %s, got %q and %v, want HELLO, a line on standard error and code 7", websockets, out, err)
		}
	}
}

func TestAttachReachesTheContainersOwnProcess(t *testing.T) {
	f := parallel(t)
	app := labtest.Shell("app", "read name; echo hello $name")
	app.Stdin = true
	pod := labtest.NewPod("listener", node2, app)
	pod.Spec.RestartPolicy = v1.RestartPolicyNever
	f.Start(pod)

	ctx, cancel := context.WithTimeout(f.Ctx, labtest.WaitTimeout)
	defer cancel()
	_, err := cluster.Hub.RunWithInput(ctx, "world\n", "kubectl", "attach", "-i", "-n", f.NS, pod.Name)
	f.Must(err)
	f.AwaitEnd(pod.Name, v1.PodSucceeded)
	if got := f.Logs(pod.Name, v1.PodLogOptions{}); got != "hello world\n" {
		t.Errorf("the container printed %q", got)
	}
}

// fetch returns the status and the body of a GET. token may be empty.
func (f *fixture) fetch(from *http.Client, url, token string) (int, string) {
	f.Helper()
	ctx, cancel := context.WithTimeout(f.Ctx, labtest.WaitTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	f.Must(err)
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	response, err := from.Do(request)
	f.Must(err)
	body, err := io.ReadAll(response.Body)
	f.Must(errors.Join(err, response.Body.Close()))
	return response.StatusCode, string(body)
}

func TestPortForwardReachesThePod(t *testing.T) {
	f := parallel(t)
	pod := f.Start(labtest.NewPod("server", node2, echoServer()))

	ctx, cancel := context.WithTimeout(f.Ctx, labtest.WaitTimeout)
	defer cancel()
	forward := cluster.Hub.Command(ctx, "kubectl", "port-forward", "-n", f.NS, "--address=127.0.0.1", pod.Name, fmt.Sprint(":", httpPort))
	out, err := forward.StdoutPipe()
	f.Must(err)
	f.Must(forward.Start())
	defer func() {
		cancel()
		_ = forward.Wait() // it was killed
	}()
	said, err := bufio.NewReader(out).ReadString('\n')
	f.Must(err)
	address := regexp.MustCompile(`127\.0\.0\.1:\d+`).FindString(said)
	for range 2 {
		if _, body := f.fetch(cluster.Hub.HTTP(nil), "http://"+address+"/hostname", ""); body != pod.Name {
			t.Errorf("the reply is %q, want the pod's name", body)
		}
	}
}

func (f *fixture) tokenOf(account string) string {
	f.Helper()
	accounts := client.CoreV1().ServiceAccounts(f.NS)
	_, err := accounts.Create(f.Ctx, &v1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: account}}, metav1.CreateOptions{})
	f.Must(err)
	var reply *authenticationv1.TokenRequest
	f.Eventually("a token", func() error {
		reply, err = accounts.CreateToken(f.Ctx, account, &authenticationv1.TokenRequest{}, metav1.CreateOptions{})
		return err
	})
	return reply.Status.Token
}

func TestKubeletAPIAnswersOnlyThoseWithTheRight(t *testing.T) {
	f := parallel(t)
	bindings := client.RbacV1().ClusterRoleBindings()
	_, err := bindings.Create(f.Ctx, &rbacv1.ClusterRoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: f.NS},
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: "system:kubelet-api-admin"},
		Subjects:   []rbacv1.Subject{{Kind: rbacv1.ServiceAccountKind, Namespace: f.NS, Name: "operator"}},
	}, metav1.CreateOptions{})
	f.Must(err)
	f.Cleanup(func() { f.Must(bindings.Delete(f.Ctx, f.NS, metav1.DeleteOptions{})) })
	operator, stranger := f.tokenOf("operator"), f.tokenOf("stranger")
	pod := f.Start(labtest.NewPod("private", node1, labtest.Shell("app", labtest.Idle)))

	// The node signs its own serving certificate, so there is nothing to check it against.
	as := func(user string, groups ...string) *http.Client {
		config := &tls.Config{InsecureSkipVerify: true}
		if user != "" {
			certificate, err := cluster.ClientCert(user, groups...)
			f.Must(err)
			config.Certificates = []tls.Certificate{certificate}
		}
		return cluster.Hub.HTTP(config)
	}
	for who, c := range map[string]struct {
		client *http.Client
		token  string
		status int
	}{
		"nobody":                       {as(""), "", http.StatusUnauthorized},
		"a made-up token":              {as(""), "not-a-token", http.StatusUnauthorized},
		"a token without rights":       {as(""), stranger, http.StatusForbidden},
		"a certificate without rights": {as("stranger"), "", http.StatusForbidden},
		"a token with rights":          {as(""), operator, http.StatusOK},
		"a certificate with rights":    {as("admin", "system:masters"), "", http.StatusOK},
	} {
		for _, path := range []string{"/pods", "/healthz", "/containerLogs/" + f.NS + "/" + pod.Name + "/app"} {
			status, body := f.fetch(c.client, "https://"+node1.IP+":10250"+path, c.token)
			if status != c.status {
				t.Errorf("%s gets %d for %s, want %d: %.200s", who, status, path, c.status, body)
			}
			if listed := strings.Contains(body, string(pod.UID)); path == "/pods" && listed != (c.status == http.StatusOK) {
				t.Errorf("whether %s sees the pod listed: %t", who, listed)
			}
		}
	}
}

func TestHealthzAnswersOnTheNodesLoopback(t *testing.T) {
	f := parallel(t)
	f.Settle(node1)
	if status, body := f.fetch(node1.HTTP(nil), "http://127.0.0.1:10248/healthz", ""); status != http.StatusOK || strings.TrimSpace(body) != "ok" {
		t.Errorf("got %d %q, want 200 ok", status, body)
	}
}
