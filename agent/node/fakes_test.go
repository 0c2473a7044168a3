package node

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"net/netip"
	"strconv"
	"sync"
	"testing/fstest"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	coordinationv1 "k8s.io/api/coordination/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/kube/kubetest"
)

var errDown = errors.New("connection refused")

// A fakeEnv is the API server, the runtime and the disk of one test.
type fakeEnv struct {
	mu sync.Mutex

	apiDown, dropsFeatures bool
	node                   *v1.Node
	lease                  *coordinationv1.Lease
	version, patches       int
	watcher                *watch.RaceFreeFakeWatcher
	// interfere is another writer, which gets in just before each patch of the Node.
	interfere func(*v1.Node)

	runtimeDown, noNetwork bool
	podCIDR                string
	images                 []*rt.Image
}

func (w *fakeEnv) do(change func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change()
}

func (w *fakeEnv) store(node *v1.Node) *v1.Node {
	w.version++
	w.node = node.DeepCopy()
	w.node.UID, w.node.ResourceVersion = "node-uid", strconv.Itoa(w.version)
	if w.dropsFeatures {
		w.node.Status.Features = nil
	}
	if w.watcher != nil {
		w.watcher.Modify(w.node.DeepCopy())
	}
	return w.node.DeepCopy()
}

// answer serves a request under the lock, unless the server is down.
func answer[T any](w *fakeEnv, down *bool, serve func() (T, error)) (T, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if *down {
		var none T
		return none, errDown
	}
	return serve()
}

type fakeNodes struct{ *fakeEnv }

func (w fakeNodes) List(context.Context, metav1.ListOptions) (*v1.NodeList, error) {
	return answer(w.fakeEnv, &w.apiDown, func() (*v1.NodeList, error) {
		list := &v1.NodeList{ListMeta: metav1.ListMeta{ResourceVersion: strconv.Itoa(w.version)}}
		if w.node != nil {
			list.Items = []v1.Node{*w.node.DeepCopy()}
		}
		return list, nil
	})
}

func (w fakeNodes) Watch(context.Context, metav1.ListOptions) (watch.Interface, error) {
	return answer(w.fakeEnv, &w.apiDown, func() (watch.Interface, error) {
		w.watcher = watch.NewRaceFreeFake()
		if w.node != nil {
			w.watcher.Modify(w.node.DeepCopy())
		}
		return w.watcher, nil
	})
}

func (w fakeNodes) Get(_ context.Context, name string, _ metav1.GetOptions) (*v1.Node, error) {
	return answer(w.fakeEnv, &w.apiDown, func() (*v1.Node, error) {
		if w.node == nil {
			return nil, apierrors.NewNotFound(v1.Resource("nodes"), name)
		}
		return w.node.DeepCopy(), nil
	})
}

func (w fakeNodes) Create(_ context.Context, node *v1.Node, _ metav1.CreateOptions) (*v1.Node, error) {
	return answer(w.fakeEnv, &w.apiDown, func() (*v1.Node, error) { return w.store(node), nil })
}

func (w fakeNodes) Patch(_ context.Context, name string, kind types.PatchType, patch []byte, _ metav1.PatchOptions, _ ...string) (*v1.Node, error) {
	return answer(w.fakeEnv, &w.apiDown, func() (*v1.Node, error) {
		if w.node == nil {
			return nil, apierrors.NewNotFound(v1.Resource("nodes"), name)
		}
		if w.interfere != nil {
			w.interfere(w.node)
			w.store(w.node)
		}
		node, err := kubetest.Patched(w.node, kind, patch)
		if err != nil {
			return nil, err
		}
		w.patches++
		return w.store(node), nil
	})
}

type fakeLeases struct{ *fakeEnv }

func (w fakeLeases) Create(_ context.Context, lease *coordinationv1.Lease, _ metav1.CreateOptions) (*coordinationv1.Lease, error) {
	return answer(w.fakeEnv, &w.apiDown, func() (*coordinationv1.Lease, error) {
		w.lease = lease.DeepCopy()
		return lease, nil
	})
}

func (w fakeLeases) Patch(_ context.Context, name string, kind types.PatchType, patch []byte, _ metav1.PatchOptions, _ ...string) (*coordinationv1.Lease, error) {
	return answer(w.fakeEnv, &w.apiDown, func() (*coordinationv1.Lease, error) {
		if w.lease == nil {
			return nil, apierrors.NewNotFound(coordinationv1.Resource("leases"), name)
		}
		w.lease.ResourceVersion += "1" // as if someone else had just written it
		lease, err := kubetest.Patched(w.lease, kind, patch)
		if err == nil {
			w.lease = lease.DeepCopy()
		}
		return lease, err
	})
}

func (w *fakeEnv) Version(context.Context, *rt.VersionRequest, ...grpc.CallOption) (*rt.VersionResponse, error) {
	return &rt.VersionResponse{RuntimeName: "containerd", RuntimeVersion: "2.1.0"}, nil
}

func (w *fakeEnv) Status(context.Context, *rt.StatusRequest, ...grpc.CallOption) (*rt.StatusResponse, error) {
	return answer(w, &w.runtimeDown, func() (*rt.StatusResponse, error) {
		return &rt.StatusResponse{
			Status: &rt.RuntimeStatus{Conditions: []*rt.RuntimeCondition{
				{Type: rt.RuntimeReady, Status: true},
				{Type: rt.NetworkReady, Status: !w.noNetwork, Message: "cni plugin not initialized"},
			}},
			RuntimeHandlers: []*rt.RuntimeHandler{{Name: "runc"}, {Name: ""}},
			Features:        &rt.RuntimeFeatures{SupplementalGroupsPolicy: true},
		}, nil
	})
}

func (w *fakeEnv) UpdateRuntimeConfig(_ context.Context, in *rt.UpdateRuntimeConfigRequest, _ ...grpc.CallOption) (*rt.UpdateRuntimeConfigResponse, error) {
	w.do(func() { w.podCIDR = in.RuntimeConfig.NetworkConfig.PodCidr })
	return &rt.UpdateRuntimeConfigResponse{}, nil
}

func (w *fakeEnv) ListImages(context.Context, *rt.ListImagesRequest, ...grpc.CallOption) (*rt.ListImagesResponse, error) {
	return answer(w, &w.runtimeDown, func() (*rt.ListImagesResponse, error) { return &rt.ListImagesResponse{Images: w.images}, nil })
}

func (w *fakeEnv) host() host {
	files := fstest.MapFS{}
	for name, text := range map[string]string{
		"sys/devices/system/cpu/online":  "0-3\n",
		"proc/meminfo":                   "MemTotal:  8388608 kB\nSwapTotal: 0 kB\n",
		"proc/sys/kernel/random/boot_id": "this-boot\n",
		"proc/sys/kernel/pid_max":        "32768\n",
		"etc/os-release":                 "NAME=x\nPRETTY_NAME=\"Some Linux 1\"\n",

		"sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages": "512\n",
	} {
		files[name] = &fstest.MapFile{Data: []byte(text)}
	}
	return host{
		files: files,
		statfs: func(_ string, stat *unix.Statfs_t) error {
			*stat = unix.Statfs_t{Frsize: 1 << 30, Blocks: 100}
			return nil
		},
		interfaces: func() (all []net.Addr, _ error) {
			for _, ip := range []string{"127.0.1.1", "10.0.0.5", "10.0.0.6", "fd00::5"} {
				all = append(all, &net.IPNet{IP: net.ParseIP(ip)})
			}
			return all, nil
		},
		lookup: func(_ context.Context, _, name string) (ips []netip.Addr, _ error) {
			if name != "in-dns" {
				return nil, fs.ErrNotExist
			}
			return parseIPs("127.0.1.1", "192.0.2.1", "fd00::5", "10.0.0.6"), nil
		},
		defaultRouteIP: func(net.IP) (net.IP, error) { return net.ParseIP("10.0.0.5"), nil },
	}
}

func parseIPs(texts ...string) (ips []netip.Addr) {
	for _, text := range texts {
		ips = append(ips, netip.MustParseAddr(text))
	}
	return ips
}
