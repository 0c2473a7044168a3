package staticpod

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"keelson/internal/podspec"
)

const fetchTimeout = 10 * time.Second

// pollURL reads the manifests at staticPodURL at each interval and sends the result, until ctx ends.
func (o Options) pollURL(ctx context.Context, send func([]readResult)) {
	origin := "staticPodURL"
	// The origin is logged, and these parts of the URL may hold credentials.
	if u, err := url.Parse(o.URL); err == nil {
		u.User, u.RawQuery = nil, ""
		origin = u.String()
	}
	parser := parser{o.NodeName, podspec.SourceHTTP, map[string]parsed{}}
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		data, err := fetch(ctx, o.URL, o.Header)
		result := readResult{err: err}
		if err == nil && len(data) > 0 { // An empty response means no pods.
			result = parser.parse(origin, data)
		}
		result.source, result.origin = podspec.SourceHTTP, origin
		send([]readResult{result})
	}, o.URLInterval)
}

func fetch(ctx context.Context, address string, header http.Header) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, withoutURL(err)
	}
	for name, values := range header {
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

// withoutURL strips the URL, which may hold credentials, from an HTTP client's error.
func withoutURL(err error) error {
	if wrapper, ok := errors.AsType[*url.Error](err); ok {
		return wrapper.Err
	}
	return err
}
