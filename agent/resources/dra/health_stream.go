package dra

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	healthapi "k8s.io/kubelet/pkg/apis/dra-health/v1"

	"keelson/internal/wake"
)

const (
	// defaultHealthTimeout is how long a report holds, unless the driver says otherwise.
	defaultHealthTimeout = 30 * time.Second
	// maxReports limits the devices whose health is kept for one instance. A driver may name devices that do not exist.
	maxReports = 16384
	// streamRetry is the pause after a health stream has ended.
	streamRetry = 5 * time.Second
)

// A deviceID names a device in the cluster.
type deviceID struct{ driver, pool, name string }

// A report is what a driver last said of one device. Its fields are stock's checkpoint format.
type report struct {
	PoolName, DeviceName string
	Health               v1.ResourceHealthStatus
	LastUpdated          time.Time
	HealthCheckTimeout   time.Duration
	Message              string
}

func (r report) expiry() time.Time {
	return r.LastUpdated.Add(cmp.Or(r.HealthCheckTimeout, defaultHealthTimeout))
}

func (r report) expired(now time.Time) bool { return !now.Before(r.expiry()) }

// repeats reports whether two reports differ in nothing but their time.
func (r report) repeats(other report) bool {
	r.LastUpdated = other.LastUpdated
	return r == other
}

// newReport takes the time from this node's clock, and makes the message one that the API server accepts.
func newReport(d *healthapi.DeviceHealth, now time.Time) report {
	r := report{
		PoolName: d.GetDevice().GetPoolName(), DeviceName: d.GetDevice().GetDeviceName(),
		Health: v1.ResourceHealthStatusUnknown, LastUpdated: now, HealthCheckTimeout: defaultHealthTimeout, Message: d.GetMessage(),
	}
	switch d.GetHealth() {
	case healthapi.HealthStatus_HEALTHY:
		r.Health = v1.ResourceHealthStatusHealthy
	case healthapi.HealthStatus_UNHEALTHY:
		r.Health = v1.ResourceHealthStatusUnhealthy
	}
	if seconds := d.GetHealthCheckTimeoutSeconds(); seconds > 0 {
		r.HealthCheckTimeout = time.Duration(min(seconds, math.MaxInt32)) * time.Second
	}
	if len(r.Message) > v1.ResourceHealthMessageMaxLength {
		r.Message = strings.ToValidUTF8(r.Message[:v1.ResourceHealthMessageMaxLength-len("...")], "") + "..."
	}
	return r
}

// healthService chooses between v1 and v1alpha1, whose messages are the same on the wire. Before 1.37 a driver
// did not have to offer the service in order to be asked, so one that offers neither is asked too.
func healthService(offered []string) string {
	if slices.Contains(offered, healthapi.DRAResourceHealthService) {
		return healthapi.DRAResourceHealthService
	}
	return "v1alpha1.DRAResourceHealth"
}

// watchHealth keeps an instance's health stream open while the gate is on, until ctx ends.
func (d *Drivers) watchHealth(ctx context.Context, i *instance, service string) {
	for ctx.Err() == nil {
		if changed := d.options.Gates.Changed(); !d.options.Gates.On("ResourceHealthStatus") {
			wake.Await(ctx, changed)
			continue
		}
		err := d.receiveHealth(ctx, i, service)
		d.mu.Lock()
		i.reports = nil
		d.mu.Unlock()
		d.healthChanged.Send()
		if status.Code(err) == codes.Unimplemented {
			return
		}
		slog.Debug("The health stream of a DRA driver has ended", "driver", i.driver, "err", err)
		wake.Sleep(ctx, streamRetry, nil)
	}
}

func (d *Drivers) receiveHealth(ctx context.Context, i *instance, service string) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := i.connection.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, "/"+service+"/NodeWatchResources", grpc.WaitForReady(true))
	if err != nil {
		return err
	}
	// If sending fails, RecvMsg returns the cause.
	_ = stream.SendMsg(&healthapi.NodeWatchResourcesRequest{})
	for {
		reply := &healthapi.NodeWatchResourcesResponse{}
		if err := stream.RecvMsg(reply); err != nil {
			return err
		}
		d.record(i, reply.Devices)
	}
}

// record keeps the reports of one message. A device that the message leaves out keeps its last one until that expires.
func (d *Drivers) record(i *instance, devices []*healthapi.DeviceHealth) {
	now := time.Now()
	d.mu.Lock()
	defer d.mu.Unlock()
	if i.reports == nil {
		i.reports = map[deviceID]report{}
	}
	maps.DeleteFunc(i.reports, func(_ deviceID, r report) bool { return r.expired(now) })
	for _, device := range devices {
		r := newReport(device, now)
		id := deviceID{i.driver, r.PoolName, r.DeviceName}
		last, known := i.reports[id]
		if max(len(id.pool), len(id.name)) > resourcev1.PoolNameMaxLength || !known && len(i.reports) >= maxReports {
			i.warnDropped.Do(func() {
				slog.Warn("A DRA driver reports the health of too many devices, or of invalid ones; those are ignored", "driver", i.driver, "limit", maxReports)
			})
			continue
		}
		i.reports[id] = r
		delete(d.savedReports, id)
		if !r.repeats(last) {
			d.healthChanged.Send()
		}
	}
}

// report returns the report that holds for a device: the newest instance's, so that the end of another changes nothing.
func (d *Drivers) report(id deviceID, now time.Time) (_ report, found bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, i := range slices.Backward(d.instances) {
		if r := i.reports[id]; !r.expired(now) {
			return r, true
		}
	}
	if r := d.savedReports[id]; !r.expired(now) {
		return r, true
	}
	return report{}, false
}
