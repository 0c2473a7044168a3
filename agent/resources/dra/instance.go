package dra

import (
	"context"
	"fmt"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	api "k8s.io/kubelet/pkg/apis/dra/v1"
)

const callTimeout = 45 * time.Second

// An instance is one process of a driver. Two overlap during a rolling update.
type instance struct {
	driver, endpoint string
	// service is the gRPC service of v1 or v1beta1. Their messages are the same on the wire.
	service    string
	connection *grpc.ClientConn
	calls      *prometheus.HistogramVec
	// connected is guarded by Drivers.mu.
	connected bool
}

// close ignores the only possible error, which is for a connection that is already closed.
func (i *instance) close() { _ = i.connection.Close() }

func (i *instance) call(ctx context.Context, method string, request, reply proto.Message) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	path, start := "/k8s.io.kubelet.pkg.apis.dra."+i.service+"/"+method, time.Now()
	err := i.connection.Invoke(ctx, path, request, reply)
	i.calls.WithLabelValues(i.driver, path, status.Code(err).String()).Observe(time.Since(start).Seconds())
	if err != nil {
		return fmt.Errorf("%s of DRA driver %s: %w", method, i.driver, err)
	}
	return nil
}

// claimError turns a driver's response for one claim into an error, or nil.
func (i *instance) claimError(method string, answered bool, message string) error {
	switch {
	case !answered:
		return fmt.Errorf("%s of DRA driver %s skipped it", method, i.driver)
	case message != "":
		return fmt.Errorf("%s failed in DRA driver %s: %s", method, i.driver, message)
	}
	return nil
}

func (claim *claimInfo) reference() []*api.Claim {
	return []*api.Claim{{Namespace: claim.Namespace, Name: claim.ClaimName, Uid: string(claim.ClaimUID)}}
}

func (i *instance) prepare(ctx context.Context, claim *claimInfo) ([]device, error) {
	const method = "NodePrepareResources"
	reply := &api.NodePrepareResourcesResponse{}
	if err := i.call(ctx, method, &api.NodePrepareResourcesRequest{Claims: claim.reference()}, reply); err != nil {
		return nil, err
	}
	result, answered := reply.Claims[string(claim.ClaimUID)]
	var devices []device
	for _, d := range result.GetDevices() {
		devices = append(devices, device{d.PoolName, d.DeviceName, d.RequestNames, d.CdiDeviceIds})
	}
	return devices, i.claimError(method, answered, result.GetError())
}

func (i *instance) unprepare(ctx context.Context, claim *claimInfo) error {
	const method = "NodeUnprepareResources"
	reply := &api.NodeUnprepareResourcesResponse{}
	if err := i.call(ctx, method, &api.NodeUnprepareResourcesRequest{Claims: claim.reference()}, reply); err != nil {
		return err
	}
	result, answered := reply.Claims[string(claim.ClaimUID)]
	return i.claimError(method, answered, result.GetError())
}
