package volumes

import (
	"context"
	"encoding/json"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"

	"keelson/internal/gates"
	"keelson/internal/kube/kubetest"
	"keelson/internal/safepath"
	"keelson/volumes/csi"
	"keelson/volumes/internal/disk"
)

const (
	driverName = "disk.example.com"
	uniqueName = "kubernetes.io/csi/disk.example.com^handle"
)

// A cluster is a fixture with a CSI driver that makes real mounts, and the API that CSI needs.
// Its attach controller attaches whatever is reported in use.
type cluster struct {
	*fixture
	spec.UnimplementedNodeServer
	drivers  *csi.Volumes
	stop     func()
	settled  chan struct{}
	socket   string
	data     string
	events   *record.FakeRecorder
	settings storagev1.CSIDriverSpec
	metrics  *prometheus.Registry
	// gates and fileContext take effect at the next boot.
	gates       gates.Set
	fileContext string

	mu      sync.Mutex
	changed chan struct{}
	node    *v1.Node
	csiNode *storagev1.CSINode
	limit   int64
	calls   []string
	// failures are returned in place of a method's work, and lost after it.
	failures, lost map[string]error
	published      *spec.NodePublishVolumeRequest
	size           int64
	// flags has the mount flags of each Stage and Publish.
	flags []string
	// onCall runs before the driver takes up a call.
	onCall func()
}

func newCluster(f *fixture) *cluster {
	c := &cluster{
		fixture: f, data: f.t.TempDir(), events: record.NewFakeRecorder(64), stop: func() {},
		settings: storagev1.CSIDriverSpec{VolumeLifecycleModes: []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecyclePersistent}},
		changed:  make(chan struct{}), node: &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node", UID: "node"}},
		failures: map[string]error{}, lost: map[string]error{},
	}
	f.bindLocal("")
	f.pv.Spec.PersistentVolumeSource = v1.PersistentVolumeSource{CSI: &v1.CSIPersistentVolumeSource{Driver: driverName, VolumeHandle: "handle", FSType: "ext4"}}
	f.pv.Spec.Capacity = v1.ResourceList{v1.ResourceStorage: resource.MustParse("1Gi")}
	f.claim.Status.Capacity = f.pv.Spec.Capacity.DeepCopy()
	// A socket's path must be short, and a test's directory is named after the test.
	root, err := safepath.OpenRoot(f.root)
	must(f.t, err)
	c.socket = filepath.Join(safepath.ProcPath(root), "csi.sock")
	listener, err := net.Listen("unix", c.socket)
	must(f.t, err)
	server := grpc.NewServer(grpc.UnaryInterceptor(c.intercept))
	spec.RegisterNodeServer(server, c)
	go func() { _ = server.Serve(listener) }()
	f.t.Cleanup(func() { c.stop(); server.Stop(); discard(root) })
	c.boot()
	c.register()
	return c
}

// boot starts a new agent, which knows only what is on disk.
func (c *cluster) boot() {
	c.stop()
	c.settled, c.metrics = make(chan struct{}), prometheus.NewRegistry()
	c.restartWith(&csi.Options{
		NodeName: "node", Objects: c, Node: c, Nodes: nodes{c}, CSINodes: csiNodes{c}, Events: c.events, Metrics: c.metrics,
		Gates: c.gates, FileContext: c.fileContext,
	})
	c.drivers = c.CSI()
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { _ = c.drivers.Run(ctx, c.settled) })
	c.stop = func() { cancel(); running.Wait() }
}

func (c *cluster) register() {
	must(c.t, c.drivers.Register(c.t.Context(), driverName, c.socket, []string{"1.0.0"}))
}

func (c *cluster) edit(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
	close(c.changed)
	c.changed = make(chan struct{})
}

func (c *cluster) Await(ctx context.Context, test func(*v1.Node) bool) error {
	for {
		c.mu.Lock()
		passed, changed := test(c.node.DeepCopy()), c.changed
		c.mu.Unlock()
		if passed {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// until waits for a test of the cluster to pass. The limit only turns a hang into a message.
func (c *cluster) until(what string, test func() bool) {
	c.t.Helper()
	ctx, cancel := context.WithTimeout(c.t.Context(), time.Minute)
	defer cancel()
	if c.Await(ctx, func(*v1.Node) bool { return test() }) != nil {
		c.t.Fatalf("it never happened that %s", what)
	}
}

func (c *cluster) wantCalls(want ...string) {
	c.t.Helper()
	c.edit(func() {
		if !slices.Equal(c.calls, want) {
			c.t.Errorf("the driver got %q, want %q", c.calls, want)
		}
		c.calls = nil
	})
}

// wantClean removes pods, and checks that nothing is left of their volume.
func (c *cluster) wantClean(uids ...types.UID) {
	c.t.Helper()
	for _, uid := range uids {
		must(c.t, c.RemovePodDir(uid))
	}
	c.until("the volume left volumesInUse", func() bool { return len(c.node.Status.VolumesInUse) == 0 })
	must(c.t, filepath.Walk(c.root, func(path string, info os.FileInfo, err error) error {
		if depth := strings.Count(strings.TrimPrefix(path, c.root), "/"); err == nil && (depth > 5 || depth == 5 && info.Name() != "staging" && info.Name() != "publish" || strings.Contains(path, "/pods/")) {
			c.t.Errorf("%s remains", path)
		}
		return err
	}))
}

func (c *cluster) SetVolumesInUse(names []v1.UniqueVolumeName) {
	c.edit(func() {
		c.node.Status.VolumesInUse, c.node.Status.VolumesAttached = names, nil
		for _, name := range names {
			c.node.Status.VolumesAttached = append(c.node.Status.VolumesAttached, v1.AttachedVolume{Name: name})
		}
	})
}

func (c *cluster) CSIDriver(context.Context, string) (settings *storagev1.CSIDriverSpec, _ error) {
	c.edit(func() { settings = c.settings.DeepCopy() })
	return settings, nil
}

func (c *cluster) CSIDriversChanged() <-chan struct{} { return nil }

func (c *cluster) VolumeAttachment(context.Context, string) (*storagev1.VolumeAttachment, error) {
	return &storagev1.VolumeAttachment{Status: storagev1.VolumeAttachmentStatus{Attached: true, AttachmentMetadata: map[string]string{"lun": "7"}}}, nil
}

func (c *cluster) ExpiringToken(context.Context, *v1.Pod, []string, int64) (string, time.Time, time.Time, error) {
	return c.token, time.Time{}, time.Unix(0, 0), nil
}

type nodes struct{ *cluster }

func (n nodes) Get(context.Context, string, metav1.GetOptions) (node *v1.Node, _ error) {
	n.edit(func() { node = n.node.DeepCopy() })
	return node, nil
}

func (n nodes) Patch(_ context.Context, _ string, _ types.PatchType, patch []byte, _ metav1.PatchOptions, _ ...string) (_ *v1.Node, err error) {
	n.edit(func() {
		text, _ := json.Marshal(n.node)
		if text, err = jsonpatch.MergePatch(text, patch); err == nil {
			n.node = &v1.Node{}
			err = json.Unmarshal(text, n.node)
		}
	})
	return nil, err
}

type csiNodes struct{ *cluster }

func (n csiNodes) Get(_ context.Context, name string, _ metav1.GetOptions) (node *storagev1.CSINode, _ error) {
	if n.edit(func() { node = n.csiNode.DeepCopy() }); node == nil {
		return nil, apierrors.NewNotFound(storagev1.Resource("csinodes"), name)
	}
	return node, nil
}

func (n csiNodes) Create(_ context.Context, node *storagev1.CSINode, _ metav1.CreateOptions) (*storagev1.CSINode, error) {
	n.edit(func() { n.csiNode = node })
	return node, nil
}

func (n csiNodes) Patch(_ context.Context, _ string, kind types.PatchType, patch []byte, _ metav1.PatchOptions, _ ...string) (node *storagev1.CSINode, err error) {
	n.edit(func() {
		n.csiNode.ResourceVersion += "1" // as if someone else had just written it
		if node, err = kubetest.Patched(n.csiNode, kind, patch); err != nil {
			return
		}
		if before, after := n.csiNode.Spec.Drivers, node.Spec.Drivers; len(before) > 0 && len(after) > 0 && !equality.Semantic.DeepEqual(before[0], after[0]) {
			err = apierrors.NewInvalid(storagev1.SchemeGroupVersion.WithKind("CSINode").GroupKind(), "node", nil) // an entry is immutable
		} else {
			n.csiNode = node
		}
	})
	return node, err
}

func (n csiNodes) Delete(context.Context, string, metav1.DeleteOptions) error {
	n.edit(func() { n.csiNode = nil })
	return nil
}

func (c *cluster) intercept(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (reply any, err error) {
	method := strings.TrimSuffix(strings.TrimPrefix(info.FullMethod, "/csi.v1.Node/Node"), "Volume")
	var onCall func()
	if c.edit(func() { onCall = c.onCall }); onCall != nil {
		onCall()
	}
	c.edit(func() {
		if !strings.HasPrefix(method, "Get") {
			c.calls = append(c.calls, method)
		}
		if r, ok := request.(interface{ GetVolumeCapability() *spec.VolumeCapability }); ok {
			c.flags = append(c.flags, strings.Join(r.GetVolumeCapability().GetMount().GetMountFlags(), ","))
		}
		if err = c.failures[method]; err == nil {
			if reply, err = handle(ctx, request); err == nil {
				err = c.lost[method]
			}
		}
	})
	return reply, err
}

func (c *cluster) NodeGetInfo(context.Context, *spec.NodeGetInfoRequest) (*spec.NodeGetInfoResponse, error) {
	return &spec.NodeGetInfoResponse{NodeId: "i-1", MaxVolumesPerNode: c.limit, AccessibleTopology: &spec.Topology{Segments: map[string]string{"zone": "a"}}}, nil
}

func (c *cluster) NodeGetCapabilities(context.Context, *spec.NodeGetCapabilitiesRequest) (*spec.NodeGetCapabilitiesResponse, error) {
	reply := &spec.NodeGetCapabilitiesResponse{}
	for _, kind := range []spec.NodeServiceCapability_RPC_Type{
		spec.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME, spec.NodeServiceCapability_RPC_EXPAND_VOLUME, spec.NodeServiceCapability_RPC_GET_VOLUME_STATS,
	} {
		reply.Capabilities = append(reply.Capabilities, &spec.NodeServiceCapability{Type: &spec.NodeServiceCapability_Rpc{Rpc: &spec.NodeServiceCapability_RPC{Type: kind}}})
	}
	return reply, nil
}

func bindOnce(source, target string) error {
	if mounted, err := safepath.IsMountPoint(target); err != nil || mounted {
		return err
	}
	return disk.Bind(source, target)
}

func (c *cluster) NodeStageVolume(_ context.Context, r *spec.NodeStageVolumeRequest) (*spec.NodeStageVolumeResponse, error) {
	if !slices.Contains(c.node.Status.VolumesInUse, uniqueName) || r.GetPublishContext()["lun"] != "7" {
		return nil, status.Error(codes.FailedPrecondition, "staged before it was attached and in use")
	}
	return &spec.NodeStageVolumeResponse{}, bindOnce(c.data, r.GetStagingTargetPath())
}

func (c *cluster) NodeUnstageVolume(_ context.Context, r *spec.NodeUnstageVolumeRequest) (*spec.NodeUnstageVolumeResponse, error) {
	if !slices.Contains(c.node.Status.VolumesInUse, uniqueName) {
		c.t.Error("the volume left volumesInUse before it was unstaged")
	}
	return &spec.NodeUnstageVolumeResponse{}, safepath.Unmount(r.GetStagingTargetPath())
}

func (c *cluster) NodePublishVolume(_ context.Context, r *spec.NodePublishVolumeRequest) (*spec.NodePublishVolumeResponse, error) {
	c.published = r
	source := r.GetStagingTargetPath()
	if source == "" {
		source = c.data
	} else if staged, _ := safepath.IsMountPoint(source); !staged {
		return nil, status.Error(codes.FailedPrecondition, "not staged")
	}
	if r.GetVolumeCapability().GetBlock() != nil {
		return &spec.NodePublishVolumeResponse{}, disk.BindFile(filepath.Join(source, "rows"), r.GetTargetPath())
	}
	if err := unix.Mkdir(r.GetTargetPath(), 0o750); err != nil && !os.IsExist(err) {
		return nil, err
	}
	return &spec.NodePublishVolumeResponse{}, bindOnce(source, r.GetTargetPath())
}

func (c *cluster) NodeUnpublishVolume(_ context.Context, r *spec.NodeUnpublishVolumeRequest) (*spec.NodeUnpublishVolumeResponse, error) {
	return &spec.NodeUnpublishVolumeResponse{}, disk.RemoveMountPoint(r.GetTargetPath())
}

func (c *cluster) NodeExpandVolume(_ context.Context, r *spec.NodeExpandVolumeRequest) (*spec.NodeExpandVolumeResponse, error) {
	c.size = r.GetCapacityRange().GetRequiredBytes()
	return &spec.NodeExpandVolumeResponse{}, nil
}

func (c *cluster) NodeGetVolumeStats(context.Context, *spec.NodeGetVolumeStatsRequest) (*spec.NodeGetVolumeStatsResponse, error) {
	return &spec.NodeGetVolumeStatsResponse{Usage: []*spec.VolumeUsage{{Unit: spec.VolumeUsage_BYTES, Total: 100, Used: 40}}}, nil
}
