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
	// service is v1's or v1beta1's. Their messages are the same on the wire.
	service    string
	connection *grpc.ClientConn
	calls      *prometheus.HistogramVec
	// connected is guarded by the lock of Drivers.
	connected bool
}

// close fails only if it was done before.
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

// verdict turns a driver's answer about one claim into an error.
func (i *instance) verdict(method string, answered bool, problem string) error {
	switch {
	case !answered:
		return fmt.Errorf("%s of DRA driver %s skipped it", method, i.driver)
	case problem != "":
		return fmt.Errorf("%s failed in DRA driver %s: %s", method, i.driver, problem)
	}
	return nil
}

func (held *claim) reference() []*api.Claim {
	return []*api.Claim{{Namespace: held.Namespace, Name: held.ClaimName, Uid: string(held.ClaimUID)}}
}

func (i *instance) prepare(ctx context.Context, held *claim) ([]device, error) {
	const method = "NodePrepareResources"
	reply := &api.NodePrepareResourcesResponse{}
	if err := i.call(ctx, method, &api.NodePrepareResourcesRequest{Claims: held.reference()}, reply); err != nil {
		return nil, err
	}
	result, answered := reply.Claims[string(held.ClaimUID)]
	var devices []device
	for _, d := range result.GetDevices() {
		devices = append(devices, device{d.PoolName, d.DeviceName, d.RequestNames, d.CdiDeviceIds})
	}
	return devices, i.verdict(method, answered, result.GetError())
}

func (i *instance) unprepare(ctx context.Context, held *claim) error {
	const method = "NodeUnprepareResources"
	reply := &api.NodeUnprepareResourcesResponse{}
	if err := i.call(ctx, method, &api.NodeUnprepareResourcesRequest{Claims: held.reference()}, reply); err != nil {
		return err
	}
	result, answered := reply.Claims[string(held.ClaimUID)]
	return i.verdict(method, answered, result.GetError())
}
