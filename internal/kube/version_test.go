package kube

import (
	"io"
	"net/http"
	"net/http/httptest"
	"testing"

	"k8s.io/client-go/rest"

	"keelson/internal/reload"
)

func TestTheVersionIsReadOnTheSharedConnectionOrANewOne(t *testing.T) {
	replies, peers := make(chan string, 1), make(chan string, 1)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		peers <- r.RemoteAddr
		_, _ = io.WriteString(w, <-replies)
	}))
	server.EnableHTTP2 = true
	server.StartTLS()
	defer server.Close()
	client, err := New(Connect(server.URL, func(*reload.Files) (*rest.Config, error) {
		return &rest.Config{Host: server.URL, TLSClientConfig: rest.TLSClientConfig{Insecure: true}}, nil
	}))
	if err != nil {
		t.Fatal(err)
	}
	seen := map[string]bool{}
	for _, test := range []struct {
		reply, want string
		fresh       bool
		connections int
	}{
		{`{"gitVersion": "v1.36.2-eks-1"}`, "v1.36.2", false, 1},
		{`{"gitVersion": "v1.37.2", "emulationMajor": "1", "emulationMinor": "37"}`, "v1.37.2", true, 2},
		{`{"gitVersion": "v1.37.2", "emulationMajor": "1", "emulationMinor": "35"}`, "v1.35.0", true, 3},
		{`<html>`, "", false, 3},
		{`{}`, "", false, 3},
	} {
		replies <- test.reply
		got, err := client.Version(t.Context(), test.fresh)
		seen[<-peers] = true
		if (err != nil) != (test.want == "") || err == nil && got.String() != test.want || len(seen) != test.connections {
			t.Errorf("%s: got %s and %v, on %d connections so far", test.reply, got, err, len(seen))
		}
	}
}
