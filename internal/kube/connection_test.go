package kube

import (
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"keelson/internal/atomicfile"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// echo answers with its name, the protocol and the caller's token. A request for /held ends when held is closed.
func echo(t *testing.T, name string, held <-chan struct{}) *httptest.Server {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/held" {
			_ = http.NewResponseController(w).Flush()
			select {
			case <-held:
			case <-r.Context().Done():
				return
			}
		}
		_, _ = fmt.Fprint(w, name, " ", r.Proto, " ", r.Header.Get("Authorization"))
	}))
	server.EnableHTTP2 = true
	server.StartTLS()
	t.Cleanup(server.Close)
	return server
}

func TestReplacedFilesAreUsedAndNoRequestFails(t *testing.T) {
	held := make(chan struct{})
	first, second := echo(t, "first", held), echo(t, "second", held)
	kubeconfig := func(server *httptest.Server) string {
		return strings.Replace(sampleKubeconfig, `"https://127.0.0.1:6443"`, fmt.Sprintf("%q, certificate-authority: ca.crt", server.URL), 1)
	}
	path := saveKubeconfig(t, kubeconfig(first))
	replace := func(name, text string) {
		must(t, atomicfile.Write(filepath.Join(filepath.Dir(path), name), []byte(text), 0o600))
	}
	replace("ca.crt", "\ufeff"+string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: first.Certificate().Raw})))
	config, err := LoadConfig(path)
	must(t, err)
	client := &http.Client{Transport: config.Transport}
	// open returns a function that reads the rest of the reply.
	open := func(path string) func(want string) {
		t.Helper()
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, config.Host+path, nil)
		must(t, err)
		response, err := client.Do(request)
		must(t, err)
		return func(want string) {
			t.Helper()
			defer func() { _ = response.Body.Close() }()
			if got, err := io.ReadAll(response.Body); err != nil || string(got) != want {
				t.Errorf("%s: got %q, %v; want %q", path, got, err, want)
			}
		}
	}

	inFlight, watch := open("/held"), open("/held?watch=true")
	replace("token", "next\r\n")
	open("/")("first HTTP/2.0 Bearer next")
	watch("")
	close(held)
	inFlight("first HTTP/2.0 Bearer secret")

	replace("token", "")
	open("/")("first HTTP/2.0 Bearer next")
	must(t, os.Remove(path))
	open("/")("first HTTP/2.0 Bearer next")
	replace("token", "last")
	replace("kubelet.conf", kubeconfig(second))
	open("/")("second HTTP/2.0 Bearer last")
}
