package objects

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/rest"

	"keelson/internal/kube"
)

// TestMain removes client-go's process-wide pause between errors. It starts from
// the real clock, so under a simulated one it would last for years.
func TestMain(m *testing.M) {
	utilruntime.ErrorHandlers = nil
	m.Run()
}

// server is an API server in memory, with at most one ConfigMap.
type server struct {
	mu       sync.Mutex
	object   *v1.ConfigMap
	version  int
	refusals int
	down     bool
	tokens   int
	// gate, if set, holds each request until it is closed. held counts those.
	gate    chan struct{}
	held    int
	watches map[*io.PipeWriter]bool
}

func start(t *testing.T) (*Store, *server) {
	api := &server{watches: map[*io.PipeWriter]bool{}}
	client, err := kube.New(&rest.Config{Host: "http://api.invalid", Transport: api, ContentConfig: rest.ContentConfig{ContentType: runtime.ContentTypeJSON}})
	if err != nil {
		t.Fatal(err)
	}
	store := New(client)
	go func() { _ = store.Run(t.Context()) }()
	return store, api
}

func (s *server) with(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
}

func (s *server) open() (watches int) {
	s.with(func() { watches = len(s.watches) })
	return watches
}

func (s *server) put(value string, immutable bool) {
	s.with(func() {
		s.version++
		s.object = &v1.ConfigMap{
			TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "ConfigMap"},
			ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "config", ResourceVersion: strconv.Itoa(s.version)},
			Data:       map[string]string{"key": value}, Immutable: &immutable,
		}
		for w := range s.watches {
			_ = json.NewEncoder(w).Encode(metav1.WatchEvent{Type: "MODIFIED", Object: runtime.RawExtension{Object: s.object}})
		}
	})
}

func (s *server) setDown(down bool) {
	s.with(func() {
		s.down = down
		for w := range s.watches {
			_ = w.Close()
		}
		clear(s.watches)
	})
}

func (s *server) RoundTrip(request *http.Request) (*http.Response, error) {
	s.mu.Lock()
	if gate := s.gate; gate != nil {
		s.held++
		s.mu.Unlock()
		<-gate
		s.mu.Lock()
	}
	defer s.mu.Unlock()
	switch {
	case request.Context().Err() != nil:
		return nil, request.Context().Err()
	case s.down:
		return nil, errors.New("the server is down")
	case s.refusals > 0:
		s.refusals--
		return reply(http.StatusForbidden, &metav1.Status{
			TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Status"},
			Status:   metav1.StatusFailure, Code: http.StatusForbidden, Reason: metav1.StatusReasonForbidden, Message: "no relationship found",
		})
	case strings.HasSuffix(request.URL.Path, "/token"):
		var token authenticationv1.TokenRequest
		if err := json.NewDecoder(request.Body).Decode(&token); err != nil {
			return nil, err
		}
		s.tokens++
		token.Status.Token = string(token.Spec.BoundObjectRef.UID) + "-" + strconv.Itoa(s.tokens)
		return reply(http.StatusCreated, &token)
	case request.URL.Query().Get("watch") == "true":
		r, w := io.Pipe()
		s.watches[w] = true
		context.AfterFunc(request.Context(), func() {
			_ = w.Close()
			s.with(func() { delete(s.watches, w) })
		})
		return response(http.StatusOK, r), nil
	default:
		list := &v1.ConfigMapList{ListMeta: metav1.ListMeta{ResourceVersion: strconv.Itoa(s.version)}}
		if s.object != nil {
			list.Items = append(list.Items, *s.object)
		}
		return reply(http.StatusOK, list)
	}
}

func reply(code int, object runtime.Object) (*http.Response, error) {
	body, err := json.Marshal(object)
	return response(code, io.NopCloser(bytes.NewReader(body))), err
}

func response(code int, body io.ReadCloser) *http.Response {
	return &http.Response{StatusCode: code, Header: http.Header{"Content-Type": {runtime.ContentTypeJSON}}, Body: body}
}
