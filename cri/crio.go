package cri

import (
	"context"
	"encoding/json"
	"log/slog"
	"strings"
	"time"

	"google.golang.org/grpc"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/crio"
)

const (
	crioConfigTimeout = 5 * time.Second
	// crioConfigRetry is the time until settings that could not be read are asked for again.
	crioConfigRetry = time.Minute
)

// A crioReading is the outcome of asking CRI-O for its settings.
type crioReading struct {
	config crio.Config
	// dials is the client's count before it asked.
	dials uint64
	// failed is when it asked, if that was in vain.
	failed time.Time
}

// holds reports whether the reading can still be used. CRI-O changes these settings only when it restarts.
func (r *crioReading) holds(dials uint64, now time.Time) bool {
	return r != nil && r.dials == dials && (r.failed.IsZero() || now.Sub(r.failed) < crioConfigRetry)
}

// Version makes the CRI call, and remembers the runtime's name.
func (c *Client) Version(ctx context.Context, in *rt.VersionRequest, options ...grpc.CallOption) (*rt.VersionResponse, error) {
	reply, err := c.RuntimeServiceClient.Version(ctx, in, options...)
	if err == nil {
		c.name.Store(new(reply.GetRuntimeName()))
	}
	return reply, err
}

// isCRIO is false while the runtime has never answered.
func (c *Client) isCRIO(ctx context.Context) bool {
	if name := c.name.Load(); name != nil {
		return *name == crio.Name
	}
	reply, _ := c.Version(ctx, &rt.VersionRequest{}) // the caller's own calls report an outage
	return reply.GetRuntimeName() == crio.Name
}

// CRIO returns CRI-O's settings, or nil for another runtime. They are read once for each connection, and are empty if
// they cannot be read, as behind a proxy that passes only gRPC.
func (c *Client) CRIO(ctx context.Context) *crio.Config {
	limited, cancel := context.WithTimeout(ctx, crioConfigTimeout)
	defer cancel()
	if !c.isCRIO(limited) {
		return nil
	}
	reading := &crioReading{dials: c.dials.Load()}
	if last := c.crio.Load(); last.holds(reading.dials, time.Now()) {
		return new(last.config)
	}
	var err error
	if reading.config, err = crio.ReadConfig(limited, strings.TrimPrefix(c.endpoint, "unix://")); err != nil {
		slog.Debug("Cannot read CRI-O's configuration", "err", err)
		reading.failed = time.Now()
	}
	if ctx.Err() == nil { // a caller that gave up has learnt nothing about CRI-O
		c.crio.Store(reading)
	}
	return new(reading.config)
}

// PodSandboxStatus makes the CRI call, and fills in the runtime handler, which CRI-O gives only in the verbose status.
func (c *Client) PodSandboxStatus(ctx context.Context, in *rt.PodSandboxStatusRequest, options ...grpc.CallOption) (*rt.PodSandboxStatusResponse, error) {
	if !c.isCRIO(ctx) {
		return c.RuntimeServiceClient.PodSandboxStatus(ctx, in, options...)
	}
	reply, err := c.RuntimeServiceClient.PodSandboxStatus(ctx, &rt.PodSandboxStatusRequest{PodSandboxId: in.GetPodSandboxId(), Verbose: true}, options...)
	if status := reply.GetStatus(); status != nil && status.GetRuntimeHandler() == "" {
		var info struct {
			RuntimeSpec struct{ Annotations map[string]string }
		}
		_ = json.Unmarshal([]byte(reply.GetInfo()["info"]), &info) // without it, the handler is taken for the default one
		status.RuntimeHandler = info.RuntimeSpec.Annotations["io.kubernetes.cri-o.RuntimeHandler"]
	}
	return reply, err
}
