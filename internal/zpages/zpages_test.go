package zpages

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"keelson/internal/gates"
	"keelson/internal/version"
)

func get(page http.HandlerFunc, accept string) *httptest.ResponseRecorder {
	reply, request := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil)
	request.Header.Set("Accept", accept)
	page(reply, request)
	return reply
}

func TestAcceptChoosesTheForm(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := Pages{Component: "kubelet", Flags: map[string]string{"v": "2", "port": "1"}, Paths: []string{"/healthz"}, Started: time.Now()}
		time.Sleep(90 * time.Second)
		const named = ";g=config.k8s.io;v=v1beta1;as="
		for _, test := range []struct {
			page         http.HandlerFunc
			accept, want string
			code         int
		}{
			{p.Flagz, "", "port=1\nv=2\n", 200},
			{p.Flagz, "application/json, */*", "kubelet flagz\n", 200},
			{p.Flagz, "text/plain;q=0.5, application/json" + named + "Flagz",
				`{"apiVersion":"config.k8s.io/v1beta1","flags":{"port":"1","v":"2"},"kind":"Flagz","metadata":{"name":"kubelet"}}`, 200},
			{p.Flagz, "application/yaml;g=config.k8s.io;v=v1alpha1;as=Flagz", "apiVersion: config.k8s.io/v1alpha1\n", 200},
			{p.Flagz, "application/json", "as=Flagz", 406},
			{p.Flagz, "application/json" + named + "Statusz", "as=Flagz", 406},
			{p.Statusz, "text/plain", "Up: 1m30s\n", 200},
			{p.Statusz, "application/json" + named + "Statusz", `"paths":["/flagz","/healthz"],"startTime":"2000-01-01T00:00:00Z","uptimeSeconds":90`, 200},
		} {
			if reply := get(test.page, test.accept); reply.Code != test.code || !strings.Contains(reply.Body.String(), test.want) {
				t.Errorf("%s: %d %q; want %d with %q", test.accept, reply.Code, reply.Body, test.code, test.want)
			}
		}
	})
}

func TestPagesFollowTheirGates(t *testing.T) {
	release := version.NewCurrent(version.Oldest)
	p := Pages{Gates: gates.Set{Current: release, Given: map[string]bool{"ComponentFlagz": false}}}
	if code := get(p.Statusz, "").Code; code != 404 {
		t.Errorf("on the oldest release: %d", code)
	}
	release.Set(version.Newest)
	text := get(p.Statusz, "").Body.String()
	if !strings.Contains(text, "Emulation version: "+version.Newest.String()) || strings.Contains(text, "/flagz") || get(p.Flagz, "").Code != 404 {
		t.Errorf("on the newest, without flagz: %q", text)
	}
}
