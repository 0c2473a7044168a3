package staticpod

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"time"

	"keelson/internal/podspec"
	"keelson/internal/wake"
)

const fetchTimeout = 10 * time.Second

// remote reads the manifests at a URL.
type remote struct {
	url, origin string
	header      http.Header
	interval    time.Duration
	parser      parser
}

func newRemote(o StaticOptions) *remote {
	r := &remote{
		url: o.URL, origin: "staticPodURL", header: o.Header, interval: o.URLInterval,
		parser: parser{node: o.NodeName, source: podspec.SourceHTTP},
	}
	// The origin is logged, and these parts may hold credentials.
	if u, err := url.Parse(o.URL); err == nil {
		u.User, u.RawQuery = nil, ""
		r.origin = u.String()
	}
	return r
}

func (r *remote) follow(ctx context.Context, send func([]reading)) {
	for {
		data, err := r.fetch(ctx)
		result := reading{err: err}
		if err == nil && len(data) > 0 { // an empty reply is how a server says "no pods"
			result = r.parser.parse(r.origin, data)
		}
		result.source, result.origin = podspec.SourceHTTP, r.origin
		send([]reading{result})
		if !wake.Sleep(ctx, r.interval, nil) {
			return
		}
	}
}

func (r *remote) fetch(ctx context.Context) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, r.url, nil)
	if err != nil {
		return nil, withoutURL(err)
	}
	for name, values := range r.header {
		for _, value := range values {
			request.Header.Add(name, value)
		}
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, withoutURL(err)
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("the server answered %s", response.Status)
	}
	data, err := io.ReadAll(io.LimitReader(response.Body, maxManifestSize+1))
	if len(data) > maxManifestSize {
		return nil, fmt.Errorf("the reply is larger than the limit of %d bytes", maxManifestSize)
	}
	return data, err
}

func withoutURL(err error) error {
	if wrapper, ok := errors.AsType[*url.Error](err); ok {
		return wrapper.Err
	}
	return err
}
