package probes

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"

	v1 "k8s.io/api/core/v1"
)

const (
	maxRedirects = 10
	// maxHeaders bounds the headers of a reply, HTTP or gRPC.
	maxHeaders = 256 << 10
)

func checkHTTP(ctx context.Context, t Target, action *v1.HTTPGetAction) checkResult {
	request, err := newRequest(ctx, t, action, "probe")
	if err != nil {
		return checkResult{errored, err.Error()}
	}
	reply, err := send(request)
	if err != nil {
		return checkResult{failed, err.Error()}
	}
	body, err := readBody(reply)
	switch {
	case reply.StatusCode < http.StatusOK || reply.StatusCode >= http.StatusBadRequest:
		return checkResult{failed, fmt.Sprintf("HTTP probe failed with statuscode: %d", reply.StatusCode)}
	case err != nil:
		// A good status with a broken body kills no container on stock either.
		return checkResult{errored, fmt.Sprintf("read the reply of %s: %v", request.URL, err)}
	case reply.StatusCode >= http.StatusMultipleChoices:
		return checkResult{warned, "Probe terminated redirects, Response body: " + string(body)}
	default:
		return checkResult{outcome: succeeded}
	}
}

func newRequest(ctx context.Context, t Target, action *v1.HTTPGetAction, purpose string) (*http.Request, error) {
	addr, err := address(t, action.Host, action.Port)
	if err != nil {
		return nil, err
	}
	// The path may carry a query. One that is no valid URL is sent escaped.
	location := url.URL{Path: action.Path}
	if parsed, err := url.Parse(action.Path); err == nil {
		location = url.URL{Path: parsed.Path, RawPath: parsed.RawPath, RawQuery: parsed.RawQuery}
	}
	location.Scheme, location.Host = "http", addr
	if strings.EqualFold(string(action.Scheme), "https") {
		location.Scheme = "https"
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, location.String(), nil)
	if err != nil {
		return nil, err
	}
	for _, header := range action.HTTPHeaders {
		request.Header.Add(header.Name, header.Value)
	}
	// A spec overrides these defaults, or removes one by giving it an empty value.
	if request.Header.Values("User-Agent") == nil {
		request.Header.Set("User-Agent", t.userAgent(purpose))
	}
	if accept := request.Header.Values("Accept"); accept == nil {
		request.Header.Set("Accept", "*/*")
	} else if accept[0] == "" {
		request.Header.Del("Accept")
	}
	request.Host = request.Header.Get("Host")
	return request, nil
}

// userAgent returns stock's, such as kube-probe/1.34, which servers use to keep probes out of their logs.
func (t Target) userAgent(purpose string) string {
	return "kube-" + purpose + "/" + t.Release.Release().String()
}

// send makes a request on connections of its own, which end with its context.
// A shared transport would let a stalled dial or handshake outlive the request.
func send(request *http.Request) (*http.Response, error) {
	client := http.Client{
		CheckRedirect: checkRedirect,
		Transport: &http.Transport{
			DialContext: func(_ context.Context, _, addr string) (net.Conn, error) {
				return dial(request.Context(), addr)
			},
			// The API defines HTTPS probes and hooks as unverified.
			TLSClientConfig:        &tls.Config{InsecureSkipVerify: true},
			ForceAttemptHTTP2:      request.URL.Scheme == "https",
			DisableKeepAlives:      true,
			DisableCompression:     true,
			MaxResponseHeaderBytes: maxHeaders,
		},
	}
	return client.Do(request)
}

// checkRedirect keeps a pod from steering the node's requests to another host.
func checkRedirect(next *http.Request, earlier []*http.Request) error {
	if next.URL.Hostname() != earlier[0].URL.Hostname() {
		return http.ErrUseLastResponse
	}
	if len(earlier) >= maxRedirects {
		return fmt.Errorf("stopped after %d redirects", maxRedirects)
	}
	return nil
}

func readBody(reply *http.Response) ([]byte, error) {
	defer func() { _ = reply.Body.Close() }()
	return io.ReadAll(io.LimitReader(reply.Body, maxOutput))
}
