package csi

import (
	"context"
	"errors"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/client-go/tools/record"

	"keelson/internal/gates"
	"keelson/internal/version"
	"keelson/internal/wake"
)

// A countingDriver's limit is the number of times that it has been asked.
type countingDriver struct {
	spec.UnimplementedNodeServer
	asked atomic.Int64
}

func (d *countingDriver) NodeGetInfo(context.Context, *spec.NodeGetInfoRequest) (*spec.NodeGetInfoResponse, error) {
	return &spec.NodeGetInfoResponse{NodeId: "node", MaxVolumesPerNode: d.asked.Add(1)}, nil
}

// serveCountingDriver must be called outside a bubble, in which a listener would stop the clock.
func serveCountingDriver(t *testing.T) (endpoint string) {
	t.Chdir(t.TempDir()) // a socket's path must be short
	endpoint = "csi.sock"
	listener, err := net.Listen("unix", endpoint)
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer()
	spec.RegisterNodeServer(server, &countingDriver{})
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return endpoint
}

// A limitedNode has one registered driver, whose CSIDriver has a period unless that is zero.
type limitedNode struct {
	*attacher
	volumes *Volumes
	driver  *driver
	period  atomic.Int64
	edited  wake.Signal
}

func newLimitedNode(t *testing.T, endpoint string, release *version.Current, a *attacher) *limitedNode {
	n := &limitedNode{attacher: a, edited: wake.New()}
	n.volumes = New(Options{
		RootDir: t.TempDir(), Objects: n, Node: n, Events: record.NewFakeRecorder(64), Metrics: prometheus.NewRegistry(), Gates: gates.Set{Current: release},
	})
	n.driver = &driver{name: "driver", endpoint: endpoint, calls: n.volumes.calls}
	n.driver.limit.Store(&limit{asked: time.Now()})
	n.volumes.drivers["driver"] = []*driver{n.driver}
	return n
}

func (n *limitedNode) CSIDriver(context.Context, string) (*storagev1.CSIDriverSpec, error) {
	if period := n.period.Load(); period != 0 {
		return &storagev1.CSIDriverSpec{NodeAllocatableUpdatePeriodSeconds: &period}, nil
	}
	return &storagev1.CSIDriverSpec{}, nil
}

func (n *limitedNode) CSIDriversChanged() <-chan struct{} { return n.edited }

func TestALimitIsReadAsOftenAsTheCSIDriverAndTheReleaseAsk(t *testing.T) {
	endpoint := serveCountingDriver(t)
	synctest.Test(t, func(t *testing.T) {
		release := version.NewCurrent(34)
		n := newLimitedNode(t, endpoint, release, &attacher{})
		n.period.Store(10)
		go n.volumes.followLimits(t.Context())
		after := func(d time.Duration, want int64, when string) {
			t.Helper()
			time.Sleep(d)
			synctest.Wait()
			if got := n.driver.limit.Load().volumes; got != want {
				t.Errorf("%s: the limit has been read %d times, want %d", when, got, want)
			}
		}
		after(time.Minute, 0, "under 1.34")
		release.Set(35)
		after(25*time.Second, 3, "under 1.35")
		if len(n.volumes.nodeInfoStale) == 0 {
			t.Error("the CSINode is not due to be written")
		}
		for range 5 {
			n.edited.Send()
			after(0, 3, "after an edit of another CSIDriver")
		}
		after(5*time.Second, 4, "when it is due in spite of those edits")
		for _, never := range []int64{0, 1 << 62} {
			n.period.Store(never)
			n.edited.Send()
			after(time.Hour, 4, "with no period, or an endless one")
		}
	})
}

func TestOnlyALastingLackOfRoomEndsTheWaitForGood(t *testing.T) {
	const never = time.Hour
	for name, row := range map[string]struct {
		release  version.Release
		period   int64
		code     codes.Code
		attached time.Duration
		full     bool
		reads    int64
	}{
		"no room":              {37, 60, codes.ResourceExhausted, never, true, 2},
		"room is made":         {37, 60, codes.ResourceExhausted, 90 * time.Second, false, 1},
		"another error":        {37, 60, codes.Internal, never, false, 0},
		"a fixed limit":        {37, 0, codes.ResourceExhausted, never, false, 0},
		"a release without it": {34, 60, codes.ResourceExhausted, never, false, 0},
	} {
		t.Run(name, func(t *testing.T) {
			endpoint := serveCountingDriver(t)
			synctest.Test(t, func(t *testing.T) {
				refused := &storagev1.VolumeAttachment{}
				refused.Status.AttachError = &storagev1.VolumeError{Message: "no free slot", ErrorCode: new(int32(row.code))}
				at := time.Now().Add(row.attached)
				n := newLimitedNode(t, endpoint, version.NewCurrent(row.release), &attacher{listedAt: at, attachedAt: at, before: refused})
				n.period.Store(row.period)
				pv := &v1.PersistentVolume{}
				pv.Spec.CSI = &v1.CSIPersistentVolumeSource{Driver: "driver", VolumeHandle: "handle"}
				_, err := (&PublishedVolume{volumes: n.volumes, request: Request{Pod: &v1.Pod{}, PV: pv}}).awaitAttachment(t.Context())
				if errors.Is(err, ErrAttachLimit) != row.full || (err != nil) != (row.attached == never) || err != nil && !strings.Contains(err.Error(), "no free slot") {
					t.Errorf("got %v", err)
				}
				if got := n.driver.limit.Load().volumes; got != row.reads {
					t.Errorf("the limit was read %d times, want %d", got, row.reads)
				}
			})
		})
	}
}

func TestALimitChangesInPlaceOnlyWhereItIsMutable(t *testing.T) {
	d := &driver{name: "driver", info: &spec.NodeGetInfoResponse{NodeId: "node"}}
	drivers := map[string]*driver{d.name: d}
	d.limit.Store(&limit{volumes: 5})
	stored := nextCSINode(&storagev1.CSINode{}, drivers, true)
	d.limit.Store(&limit{volumes: 8})
	if got := nextCSINode(stored, drivers, true).Spec.Drivers; len(got) != 1 || *got[0].Allocatable.Count != 8 {
		t.Errorf("with mutable limits, the entries are %v", got)
	}
	if got := nextCSINode(stored, drivers, false).Spec.Drivers; len(got) != 0 {
		t.Errorf("without, the entry is not removed first: %v", got)
	}
}
