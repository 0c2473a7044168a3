package crio

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"
)

func TestReadConfig(t *testing.T) {
	const whole = `[crio]
  root = "/var/lib/containers/storage"
  [crio.runtime]
    [crio.runtime.runtimes.runc.default_annotations]
      network_dir = "another table's"
  [crio.image]
    pull_progress_timeout = "1m30s"
  [crio.network]
    cni_default_network = "pods"
    network_dir = "/etc/kubernetes/cni/net.d/"
    plugin_dirs = ["/var/lib/cni/bin", "/opt/a = b"]
`
	for reply, want := range map[string]string{
		whole:                                 "{/etc/kubernetes/cni/net.d/ [/var/lib/cni/bin /opt/a = b] pods 1m30s} <nil>",
		"[crio.network]\nnetwork_dir = \"/\"": "{/ []  0s} <nil>",
		"[crio.network]\nplugin_dirs = 7":     "crio.network.plugin_dirs: ",
		"":                                    "404 Not Found",
	} {
		socket := filepath.Join(t.TempDir(), "s")
		listener, err := net.Listen("unix", socket)
		if err != nil {
			t.Fatal(err)
		}
		server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if reply == "" || r.URL.Path != "/config" {
				w.WriteHeader(http.StatusNotFound)
			}
			_, _ = io.WriteString(w, reply)
		})}}
		server.Start()
		if got := fmt.Sprintln(ReadConfig(t.Context(), socket)); !strings.Contains(got, want) {
			t.Errorf("from %q: got %s, want %s", reply, got, want)
		}
		server.Close()
	}
}
