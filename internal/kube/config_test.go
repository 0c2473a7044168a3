package kube

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"keelson/internal/reload"
)

const sampleKubeconfig = `apiVersion: v1
kind: Config
current-context: here
contexts: [{name: here, context: {cluster: ours, user: node}}]
clusters: [{name: ours, cluster: {server: "https://127.0.0.1:6443"}}]
users: [{name: node, user: {tokenFile: token}}]
`

func saveKubeconfig(t *testing.T, text string) string {
	t.Helper()
	dir := t.TempDir()
	path := filepath.Join(dir, "kubelet.conf")
	if err := errors.Join(os.WriteFile(path, []byte(text), 0o600), os.WriteFile(filepath.Join(dir, "token"), []byte("secret"), 0o600)); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestKubeconfigPathsStartAtItsFolder(t *testing.T) {
	config, err := ReadConfig(&reload.Files{}, saveKubeconfig(t, "\ufeff"+strings.ReplaceAll(sampleKubeconfig, "\n", "\r\n")))
	if err != nil {
		t.Fatal(err)
	}
	if config.Host != "https://127.0.0.1:6443" || config.BearerToken != "secret" {
		t.Errorf("got %v", config)
	}
}

func TestABadKubeconfigIsNamedWithTheCause(t *testing.T) {
	for _, test := range []struct{ old, edit, want string }{
		{"current-context: here", "current-context: there", `no context named "there"`},
		{"cluster: ours", "cluster: theirs", `no cluster named "theirs"`},
		{"user: node", "user: other", `no user named "other"`},
		{"tokenFile: token", "client-certificate: absent.crt, client-key: token", "absent.crt"},
		{"tokenFile: token", "client-certificate: token, client-key: token", "client certificate"},
		{"kind: Config", "kind: [", "line"},
	} {
		_, err := LoadConfig(saveKubeconfig(t, strings.Replace(sampleKubeconfig, test.old, test.edit, 1)))
		if err == nil || !strings.Contains(err.Error(), "kubelet.conf") || !strings.Contains(err.Error(), test.want) {
			t.Errorf("%s: got %v, want %q", test.edit, err, test.want)
		}
	}
}
