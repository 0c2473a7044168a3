package simulated

import (
	"context"
	"strings"

	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Image is the one image that the runtime has.
const Image = "registry.lab/simulated:1"

func image() *rt.Image {
	return &rt.Image{Id: "sha256:" + strings.Repeat("5", 64), RepoTags: []string{Image}, Size: 1 << 20}
}

// Version names the runtime.
func (*Runtime) Version(context.Context, *rt.VersionRequest) (*rt.VersionResponse, error) {
	return &rt.VersionResponse{Version: "0.1.0", RuntimeName: "simulated", RuntimeVersion: "1.0.0", RuntimeApiVersion: "v1"}, nil
}

// Status says that all is ready.
func (*Runtime) Status(context.Context, *rt.StatusRequest) (*rt.StatusResponse, error) {
	return &rt.StatusResponse{
		Status:          &rt.RuntimeStatus{Conditions: []*rt.RuntimeCondition{{Type: rt.RuntimeReady, Status: true}, {Type: rt.NetworkReady, Status: true}}},
		RuntimeHandlers: []*rt.RuntimeHandler{{}}, Features: &rt.RuntimeFeatures{},
	}, nil
}

// RuntimeConfig names the cgroup driver.
func (*Runtime) RuntimeConfig(context.Context, *rt.RuntimeConfigRequest) (*rt.RuntimeConfigResponse, error) {
	return &rt.RuntimeConfigResponse{Linux: &rt.LinuxRuntimeConfiguration{CgroupDriver: rt.CgroupDriver_CGROUPFS}}, nil
}

// UpdateRuntimeConfig ignores the pod CIDR, which is too small for a thousand pods.
func (*Runtime) UpdateRuntimeConfig(context.Context, *rt.UpdateRuntimeConfigRequest) (*rt.UpdateRuntimeConfigResponse, error) {
	return &rt.UpdateRuntimeConfigResponse{}, nil
}

// ListImages lists Image.
func (*Runtime) ListImages(context.Context, *rt.ListImagesRequest) (*rt.ListImagesResponse, error) {
	return &rt.ListImagesResponse{Images: []*rt.Image{image()}}, nil
}

// ImageStatus finds Image by its name or its ID.
func (*Runtime) ImageStatus(_ context.Context, in *rt.ImageStatusRequest) (*rt.ImageStatusResponse, error) {
	if has, name := image(), in.GetImage().GetImage(); name == Image || name == has.Id {
		return &rt.ImageStatusResponse{Image: has}, nil
	}
	return &rt.ImageStatusResponse{}, nil
}

// ImageFsInfo places images on the node's own disk.
func (*Runtime) ImageFsInfo(context.Context, *rt.ImageFsInfoRequest) (*rt.ImageFsInfoResponse, error) {
	return &rt.ImageFsInfoResponse{ImageFilesystems: []*rt.FilesystemUsage{diskUsage(image().Size)}}, nil
}

func diskUsage(bytes uint64) *rt.FilesystemUsage {
	return &rt.FilesystemUsage{
		Timestamp: now(), FsId: &rt.FilesystemIdentifier{Mountpoint: "/var/lib"},
		UsedBytes: &rt.UInt64Value{Value: bytes}, InodesUsed: &rt.UInt64Value{Value: 1},
	}
}
