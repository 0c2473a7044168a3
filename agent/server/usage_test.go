package server

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"

	"google.golang.org/grpc"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

type fakeUsage struct{}

func (fakeUsage) Summary(_ context.Context, brief bool) (*statsapi.Summary, error) {
	return &statsapi.Summary{Node: statsapi.NodeStats{NodeName: map[bool]string{true: "brief", false: "whole"}[brief]}}, nil
}

func (fakeUsage) WriteResource(_ context.Context, w io.Writer) error {
	_, err := io.WriteString(w, "resource figures")
	return err
}

func (fakeUsage) WriteCAdvisor(context.Context, io.Writer) error { return errors.New("no cgroups") }

func (*fakeNode) CheckpointContainer(_ context.Context, in *rt.CheckpointContainerRequest, _ ...grpc.CallOption) (*rt.CheckpointContainerResponse, error) {
	if in.GetContainerId() == "" || in.GetTimeout() != 5 {
		return nil, errors.New("want a container and the caller's timeout")
	}
	return &rt.CheckpointContainerResponse{}, nil
}

func TestTheReadOnlyPortServesUsageButNoCheckpoint(t *testing.T) {
	f, anyone := start(t, nil), caller{}
	anyone.want(t, f.readOnly, "GET /stats/summary", 200, `"nodeName":"whole"`)
	anyone.want(t, f.readOnly, "GET /metrics/resource", 200, "resource figures")
	anyone.want(t, f.readOnly, "POST /checkpoint/shop/web/app", 404, "")
	anyone.want(t, f.health, "GET /stats/summary", 404, "")
}

func TestScrapesAreCompressedAndTheirErrorsAreNot(t *testing.T) {
	f, anyone := start(t, nil), caller{}
	for range 2 {
		for path, fragment := range map[string]string{"/metrics/resource": "resource figures", "/metrics": "go_goroutines", "/metrics/probes": "prober_probe_total"} {
			reply := anyone.do(t, f.readOnly, "GET "+path)
			text, err := io.ReadAll(reply.Body)
			if err != nil || !reply.Uncompressed || !strings.Contains(string(text), fragment) {
				t.Errorf("%s: came compressed: %t; %v; %.100q", path, reply.Uncompressed, err, text)
			}
		}
		if reply := anyone.do(t, f.readOnly, "GET /metrics/cadvisor"); reply.StatusCode != 500 || reply.Uncompressed {
			t.Errorf("a failed scrape is %s; came compressed: %t", reply.Status, reply.Uncompressed)
		}
	}
}

func TestSLIsCountHealthChecks(t *testing.T) {
	f, anyone := start(t, nil), caller{}
	f.node.sick.Store(true)
	anyone.want(t, f.health, "GET /healthz", 500, "stuck")
	anyone.want(t, f.readOnly, "GET /metrics/slis", 200, `kubernetes_healthchecks_total{name="syncloop",status="error",type="healthz"} 1`)
}
