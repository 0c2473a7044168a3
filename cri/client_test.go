package cri

import (
	"context"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// configReply is a runtime that answers RuntimeConfig with a code, and names no cgroup driver.
type configReply struct {
	rt.RuntimeServiceClient
	code codes.Code
}

func (r configReply) RuntimeConfig(context.Context, *rt.RuntimeConfigRequest, ...grpc.CallOption) (*rt.RuntimeConfigResponse, error) {
	return &rt.RuntimeConfigResponse{}, status.Error(r.code, "no")
}

func TestOnlyARuntimeWithoutRuntimeConfigIsLosingSupport(t *testing.T) {
	for code, want := range map[codes.Code]string{codes.OK: "", codes.Unavailable: "", codes.Unimplemented: "1.38.0"} {
		c, registry := &Client{RuntimeServiceClient: configReply{code: code}, metrics: newMetrics()}, prometheus.NewRegistry()
		c.RegisterMetrics(registry)
		if driver, err := c.CgroupDriver(t.Context()); driver != "" || (err != nil) != (code == codes.Unavailable) {
			t.Errorf("%s: got driver %q and error %v", code, driver, err)
		}
		families, err := registry.Gather()
		if err != nil {
			t.Fatal(err)
		}
		got := ""
		for _, family := range families {
			if series := family.GetMetric()[0]; family.GetName() == "kubelet_cri_losing_support" && series.GetGauge().GetValue() == 1 {
				got = series.GetLabel()[0].GetValue()
			}
		}
		if got != want {
			t.Errorf("%s: support is lost in %q, want %q", code, got, want)
		}
	}
}
