package cri

import (
	"context"
	"testing"

	"google.golang.org/grpc"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// namedRuntime has a sandbox whose handler is only in its verbose status.
type namedRuntime struct {
	rt.RuntimeServiceClient
	name string
}

func (r namedRuntime) Version(context.Context, *rt.VersionRequest, ...grpc.CallOption) (*rt.VersionResponse, error) {
	return &rt.VersionResponse{RuntimeName: r.name}, nil
}

func (namedRuntime) PodSandboxStatus(_ context.Context, in *rt.PodSandboxStatusRequest, _ ...grpc.CallOption) (*rt.PodSandboxStatusResponse, error) {
	reply := &rt.PodSandboxStatusResponse{Status: &rt.PodSandboxStatus{Id: in.GetPodSandboxId()}}
	if in.GetVerbose() {
		reply.Info = map[string]string{"info": `{"runtimeSpec": {"annotations": {"io.kubernetes.cri-o.RuntimeHandler": "crun"}}}`}
	}
	return reply, nil
}

func TestOnlyCRIOIsAskedForMoreThanCRI(t *testing.T) {
	for name, want := range map[string]string{"cri-o": "crun", "containerd": ""} {
		c := &Client{RuntimeServiceClient: namedRuntime{name: name}, endpoint: t.TempDir() + "/absent"}
		reply, err := c.PodSandboxStatus(t.Context(), &rt.PodSandboxStatusRequest{PodSandboxId: "s"})
		if got := sandboxOf(reply.GetStatus()); err != nil || got.ID != "s" || got.Handler != want {
			t.Errorf("%s: got %+v and %v, want the handler %q", name, got, err, want)
		}
		if config := c.CRIO(t.Context()); (config != nil) != (name == "cri-o") {
			t.Errorf("%s has the settings %+v", name, config)
		}
	}
}
