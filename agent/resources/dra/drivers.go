package dra

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	api "k8s.io/kubelet/pkg/apis/dra/v1"

	"keelson/agent/resources/socket"
	"keelson/internal/wake"
)

// Drivers tracks the registered DRA drivers and their connections. It is a plugins.Handler.
type Drivers struct {
	options Options
	calls   *prometheus.HistogramVec
	// disconnected is sent when an instance loses its connection or is removed.
	disconnected wake.Signal
	// healthChanged is sent when a report changes, or the devices that pods have.
	healthChanged wake.Signal

	mu sync.Mutex
	// instances are in the order of their registration.
	instances []*instance
	// disconnectedAt is when an instance last disconnected or was removed, by driver name.
	disconnectedAt map[string]time.Time
	waiting        sets.Set[types.UID]
	stopped        bool
	// savedReports are from the health checkpoint, for the devices of which no driver has spoken since.
	savedReports map[deviceID]report
}

func newDrivers(options Options) *Drivers {
	return &Drivers{
		options: options, disconnected: wake.New(), healthChanged: wake.New(),
		disconnectedAt: map[string]time.Time{}, waiting: sets.New[types.UID](),
		calls: durations(options.Metrics, "dra_grpc_operations_duration_seconds", "Time that DRA drivers took to answer.",
			"driver_name", "method_name", "grpc_status_code"),
	}
}

// Register adds an instance of a driver.
func (d *Drivers) Register(ctx context.Context, name, endpoint string, services []string) error {
	supported := []string{api.DRAPluginService, "v1beta1.DRAPlugin"}
	best := slices.IndexFunc(supported, func(service string) bool { return slices.Contains(services, service) })
	if best < 0 {
		return fmt.Errorf("DRA driver %s offers %q, and none of %q", name, services, supported)
	}
	connection, err := socket.Dial(endpoint)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	i := &instance{driver: name, endpoint: endpoint, service: supported[best], connection: connection, cancel: cancel, calls: d.calls}
	d.Deregister(name, endpoint)
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.stopped {
		i.close()
		return errors.New("the node agent is stopping")
	}
	d.instances = append(d.instances, i)
	go d.monitor(context.WithoutCancel(ctx), i)
	go d.watchHealth(ctx, i, healthService(services))
	return nil
}

// Deregister removes an instance of a driver, and leaves the others.
func (d *Drivers) Deregister(name, endpoint string) {
	d.remove(func(i *instance) bool { return i.driver == name && i.endpoint == endpoint })
}

func (d *Drivers) closeAll() {
	d.mu.Lock()
	d.stopped = true
	d.mu.Unlock()
	d.remove(func(*instance) bool { return true })
}

func (d *Drivers) remove(matches func(*instance) bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, i := range d.instances {
		if matches(i) {
			d.disconnectedAt[i.driver] = time.Now()
			go i.close()
		}
	}
	d.instances = slices.DeleteFunc(d.instances, matches)
	d.disconnected.Send()
}

// monitor keeps an instance connected until it is closed. A driver that crashes leaves its
// sockets behind, so only the connection's state shows that it is gone.
func (d *Drivers) monitor(ctx context.Context, i *instance) {
	for state := i.connection.GetState(); state != connectivity.Shutdown; state = i.connection.GetState() {
		d.setConnected(i, state == connectivity.Ready)
		i.connection.Connect()
		i.connection.WaitForStateChange(ctx, state)
	}
}

func (d *Drivers) setConnected(i *instance, connected bool) {
	var waiting sets.Set[types.UID]
	d.mu.Lock()
	if connected {
		waiting, d.waiting = d.waiting, sets.New[types.UID]()
	} else if i.connected {
		slog.Warn("A DRA driver cannot be reached", "driver", i.driver, "socket", i.endpoint)
		d.disconnectedAt[i.driver] = time.Now()
		d.disconnected.Send()
	}
	i.connected = connected
	d.mu.Unlock()
	for uid := range waiting {
		d.options.Refresh(uid)
	}
}

// newest returns a driver's newest connected instance, or else its newest. The caller holds the lock.
func (d *Drivers) newest(name string) *instance {
	var best *instance
	for _, i := range d.instances {
		if i.driver == name && (best == nil || i.connected || !best.connected) {
			best = i
		}
	}
	return best
}

// get returns the instance to call. If none is connected, the pod is refreshed once one is.
func (d *Drivers) get(name string, pod types.UID) (*instance, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	i := d.newest(name)
	if i == nil || !i.connected {
		d.waiting.Insert(pod)
	}
	if i == nil {
		return nil, fmt.Errorf("DRA driver %s is not registered", name)
	}
	return i, nil
}

const callTimeout = 45 * time.Second

// An instance is one process of a driver. Two overlap during a rolling update.
type instance struct {
	driver, endpoint string
	// service is the gRPC service of v1 or v1beta1. Their messages are the same on the wire.
	service    string
	connection *grpc.ClientConn
	calls      *prometheus.HistogramVec
	// cancel ends the watch of the devices' health.
	cancel      context.CancelFunc
	warnDropped sync.Once
	// connected and reports are guarded by Drivers.mu. reports are those of the open health stream.
	connected bool
	reports   map[deviceID]report
}

// close ignores the only possible error, which is for a connection that is already closed.
func (i *instance) close() {
	i.cancel()
	_ = i.connection.Close()
}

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
		devices = append(devices, device{d.PoolName, d.DeviceName, d.ShareId, d.RequestNames, d.CdiDeviceIds})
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
