package server

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/client-go/util/exec"
	"k8s.io/streaming/pkg/httpstream"
	"k8s.io/streaming/pkg/httpstream/spdy"
	"k8s.io/streaming/pkg/httpstream/wsstream"
)

const exitThree = `{"status":"Failure","reason":"NonZeroExitCode","details":{"causes":[{"reason":"ExitCode","message":"3"}]}}`

var insecure = &rest.Config{TLSClientConfig: rest.TLSClientConfig{Insecure: true}}

// withRuntime starts a server whose runtime streams through handler.
func withRuntime(t *testing.T, handler http.HandlerFunc) *fixture {
	f, runtime := start(t, openToAll), httptest.NewServer(handler)
	t.Cleanup(runtime.Close)
	f.node.streamURL = runtime.URL
	return f
}

// spdyOnly is a streaming server that knows no WebSocket. It calls run once the client has opened count streams.
func spdyOnly(count int, run func(streams map[string]httpstream.Stream)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if _, err := httpstream.Handshake(r, w, []string{"v4.channel.k8s.io", "portforward.k8s.io"}); err != nil {
			return
		}
		opened := make(chan httpstream.Stream, count)
		conn := spdy.NewResponseUpgrader().UpgradeResponse(w, r, func(stream httpstream.Stream, replied <-chan struct{}) error {
			go func() { <-replied; opened <- stream }()
			return nil
		})
		defer func() { _ = conn.Close() }()
		streams := map[string]httpstream.Stream{}
		for range count {
			stream := <-opened
			streams[stream.Headers().Get(v1.StreamType)] = stream
		}
		run(streams)
	}
}

// kubectl runs a command with kubectl's own WebSocket client.
func (f *fixture) kubectl(t *testing.T, path string, options remotecommand.StreamOptions) error {
	client, err := remotecommand.NewWebSocketExecutor(insecure, "GET", f.secure+path)
	must(t, err)
	return client.StreamWithContext(t.Context(), options)
}

func TestWebSocketCarriesInputToItsEndThenOutputAndExitCode(t *testing.T) {
	f := withRuntime(t, spdyOnly(4, func(streams map[string]httpstream.Stream) {
		n, _ := io.Copy(streams["stdout"], streams["stdin"])
		_, _ = fmt.Fprint(streams["stderr"], n)
		_, _ = io.WriteString(streams["error"], exitThree)
	}))
	input := strings.Repeat("0123456789", 300_000)
	var stdout, stderr bytes.Buffer
	err := f.kubectl(t, "/exec/shop/web/app?command=cat&input=1&output=1&error=1",
		remotecommand.StreamOptions{Stdin: strings.NewReader(input), Stdout: &stdout, Stderr: &stderr})
	if exit, _ := errors.AsType[exec.CodeExitError](err); exit.Code != 3 || stdout.String() != input || stderr.String() != "3000000" {
		t.Errorf("got %v, %d bytes and %q", err, stdout.Len(), stderr.String())
	}
	caller{}.want(t, f.secure, "GET /metrics", 200, `kubelet_websocket_streaming_requests_total{subresource="exec"} 1`)
}

type oneSize struct{ sent bool }

func (s *oneSize) Next() *remotecommand.TerminalSize {
	if s.sent {
		return nil
	}
	s.sent = true
	return &remotecommand.TerminalSize{Width: 132, Height: 43}
}

func TestWebSocketResizesTheTerminal(t *testing.T) {
	f := withRuntime(t, spdyOnly(3, func(streams map[string]httpstream.Stream) {
		var size remotecommand.TerminalSize
		_ = json.NewDecoder(streams["resize"]).Decode(&size)
		_, _ = fmt.Fprint(streams["stdout"], size)
		_, _ = io.WriteString(streams["error"], `{"status":"Success"}`)
	}))
	// The runtime waits for a resize stream if the container has a terminal, whatever attach asked for.
	for _, path := range []string{"/exec/shop/web/app?command=sh&output=1&tty=1", "/attach/shop/web/app?output=1"} {
		var stdout bytes.Buffer
		err := f.kubectl(t, path, remotecommand.StreamOptions{Stdout: &stdout, Tty: true, TerminalSizeQueue: &oneSize{}})
		if err != nil || stdout.String() != "{132 43}" {
			t.Errorf("%s: %q, %v", path, stdout.String(), err)
		}
	}
}

func TestACommandWithNoStatusDidNotSucceed(t *testing.T) {
	f := withRuntime(t, spdyOnly(2, func(map[string]httpstream.Stream) {}))
	err := f.kubectl(t, "/exec/shop/web/app?command=ls&output=1", remotecommand.StreamOptions{Stdout: io.Discard})
	if err == nil {
		t.Error("the command succeeded")
	}
}

func TestASessionEndsWhenItsClientGoes(t *testing.T) {
	ended := make(chan struct{})
	f := withRuntime(t, spdyOnly(2, func(streams map[string]httpstream.Stream) {
		defer close(ended)
		for err := error(nil); err == nil; {
			_, err = streams["stdout"].Write(make([]byte, 1000))
		}
	}))
	reader, writer := io.Pipe()
	must(t, reader.Close())
	client, err := remotecommand.NewWebSocketExecutor(insecure, "GET", f.secure+"/exec/shop/web/app?command=yes&output=1")
	must(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	_ = client.StreamWithContext(ctx, remotecommand.StreamOptions{Stdout: writer})
	select {
	case <-ended:
	case <-time.After(20 * time.Second):
		t.Error("the runtime still streams")
	}
}

func TestARuntimeWithoutSPDYGetsTheWebSocket(t *testing.T) {
	f := withRuntime(t, func(w http.ResponseWriter, r *http.Request) {
		if !wsstream.IsWebSocketRequest(r) {
			http.Error(w, "only WebSocket", http.StatusBadRequest)
			return
		}
		channels := []wsstream.ChannelType{wsstream.IgnoreChannel, wsstream.WriteChannel}
		conn := wsstream.NewConn(map[string]wsstream.ChannelProtocolConfig{"v5.channel.k8s.io": {Binary: true, Channels: channels}})
		if _, streams, err := conn.Open(w, r); err == nil {
			_, _ = io.WriteString(streams[1], "native")
			_ = conn.Close()
		}
	})
	var stdout bytes.Buffer
	if err := f.kubectl(t, "/exec/shop/web/app?command=ls&output=1", remotecommand.StreamOptions{Stdout: &stdout}); err != nil || stdout.String() != "native" {
		t.Errorf("got %q, %v", stdout.String(), err)
	}
}

func TestPortForwardIsTunnelled(t *testing.T) {
	f := withRuntime(t, spdyOnly(1, func(streams map[string]httpstream.Stream) { _, _ = io.Copy(streams["data"], streams["data"]) }))
	target, err := url.Parse(f.secure + "/portForward/shop/web")
	must(t, err)
	dialer, err := portforward.NewSPDYOverWebsocketDialer(target, insecure)
	must(t, err)
	conn, protocol, err := dialer.Dial("portforward.k8s.io")
	must(t, err)
	defer func() { _ = conn.Close() }()
	stream, err := conn.CreateStream(http.Header{v1.StreamType: {"data"}})
	must(t, err)
	input := bytes.Repeat([]byte("0123456789"), 100_000)
	go func() { _, _ = stream.Write(input); _ = stream.Close() }()
	if got, err := io.ReadAll(stream); err != nil || !bytes.Equal(got, input) || protocol != "portforward.k8s.io" {
		t.Errorf("got %d bytes over %q, %v", len(got), protocol, err)
	}
}
