package proxy

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"path"
	"slices"
	"strconv"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"keelson/internal/kube"
)

// A fakeAPI lists and watches the three resources that the proxy reads.
type fakeAPI struct {
	mu        sync.Mutex
	events    []apiEvent // an event's resource version is its index plus one
	changed   chan struct{}
	forbidden string
	posted    string // the bodies of all POST requests
}

type apiEvent struct {
	Type     string      `json:"type"`
	Object   kube.Object `json:"object"`
	resource string
}

func kindOf(resource string) schema.GroupVersionKind {
	return map[string]schema.GroupVersionKind{
		"services":       {Version: "v1", Kind: "Service"},
		"nodes":          {Version: "v1", Kind: "Node"},
		"endpointslices": {Group: "discovery.k8s.io", Version: "v1", Kind: "EndpointSlice"},
	}[resource]
}

func (a *fakeAPI) send(event, resource string, object kube.Object) {
	a.mu.Lock()
	defer a.mu.Unlock()
	object.GetObjectKind().SetGroupVersionKind(kindOf(resource))
	object.SetResourceVersion(strconv.Itoa(len(a.events) + 1))
	a.events = append(a.events, apiEvent{event, object, resource})
	close(a.changed)
	a.changed = make(chan struct{})
}

func (a *fakeAPI) forbid(resource string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.forbidden = resource
}

func (a *fakeAPI) posts() string {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.posted
}

func (a *fakeAPI) state() ([]apiEvent, <-chan struct{}, string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.events, a.changed, a.forbidden
}

func (a *fakeAPI) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	resource, out := path.Base(r.URL.Path), json.NewEncoder(w)
	events, changed, forbidden := a.state()
	switch {
	case resource == forbidden:
		w.WriteHeader(http.StatusForbidden)
	case resource == "kubeadm-config":
		w.WriteHeader(http.StatusNotFound)
	case r.Method == http.MethodPost:
		body, _ := io.ReadAll(r.Body)
		a.mu.Lock()
		defer a.mu.Unlock()
		a.posted += string(body)
		_, _ = io.WriteString(w, `{"apiVersion": "v1", "kind": "Event"}`)
	case r.FormValue("watch") == "":
		objects := map[string]kube.Object{}
		for _, e := range events {
			if e.resource == resource && e.Type == "DELETED" {
				delete(objects, e.Object.GetName())
			} else if e.resource == resource {
				objects[e.Object.GetName()] = e.Object
			}
		}
		version, kind := kindOf(resource).ToAPIVersionAndKind()
		_ = out.Encode(map[string]any{
			"apiVersion": version, "kind": kind + "List", "items": slices.Collect(maps.Values(objects)),
			"metadata": metav1.ListMeta{ResourceVersion: fmt.Sprint(len(events))},
		})
	default:
		for sent, _ := strconv.Atoi(r.FormValue("resourceVersion")); ; events, changed, _ = a.state() {
			for ; sent < len(events); sent++ {
				if events[sent].resource == resource {
					_ = out.Encode(events[sent])
				}
			}
			w.(http.Flusher).Flush()
			select {
			case <-changed:
			case <-r.Context().Done():
				return
			}
		}
	}
}
