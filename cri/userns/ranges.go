// Package userns allocates to each pod with a user namespace a range of host IDs that no other pod has. Each
// allocation is checkpointed in the pod's directory, in the format of stock's userns manager.
package userns

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/atomicfile"
	"keelson/internal/podspec"
	"keelson/internal/textfile"
)

// defaultIDsPerPod is the number of IDs that a Linux system expects. Any other size is a multiple of it.
const defaultIDsPerPod = 1 << 16

// maxFileSize bounds each file that this package reads.
const maxFileSize = 16 << 20

// An idRange is a range of host IDs, the same for users and groups.
type idRange struct{ first, length int64 }

func (s idRange) end() int64 { return s.first + s.length }

func (s idRange) overlaps(other idRange) bool { return s.first < other.end() && other.first < s.end() }

// Ranges allocates ID ranges to pods. Calls for different pods may be concurrent.
type Ranges struct {
	podsDir   string
	pool      idRange
	idsPerPod int64

	mu        sync.Mutex
	allocated map[types.UID]idRange
}

// New finds the IDs that the node may allocate, and loads the pods' checkpoints. An idsPerPod of 0 means 65536.
func New(rootDir string, maxPods int, idsPerPod int64) (*Ranges, error) {
	delegated, err := delegatedIDs()
	if err != nil {
		return nil, fmt.Errorf("user namespaces: %w", err)
	}
	return open(rootDir, maxPods, idsPerPod, delegated)
}

func open(rootDir string, maxPods int, idsPerPod int64, delegated idRange) (*Ranges, error) {
	idsPerPod = cmp.Or(idsPerPod, defaultIDsPerPod)
	pool, err := choosePool(delegated, idsPerPod, maxPods)
	if err != nil {
		return nil, fmt.Errorf("user namespaces: %w", err)
	}
	r := &Ranges{podsDir: filepath.Join(rootDir, "pods"), pool: pool, idsPerPod: idsPerPod, allocated: map[types.UID]idRange{}}
	entries, err := os.ReadDir(r.podsDir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("user namespaces: %w", err)
	}
	for _, entry := range entries {
		if !entry.IsDir() {
			continue
		}
		// A range that was allocated under other settings is kept, because its pod is running with it.
		uid := types.UID(entry.Name())
		switch ids, err := readCheckpoint(r.path(uid)); {
		case err == nil:
			r.allocated[uid] = ids
		case !errors.Is(err, fs.ErrNotExist):
			slog.Warn("Setting aside a pod's unreadable user namespace file", "err", errors.Join(err, os.Rename(r.path(uid), r.path(uid)+".corrupt")))
		}
	}
	return r, nil
}

// Get returns a pod's user namespace, the same every time. A pod that wants its
// own needs a handler that supports them; nil stands for an unknown handler.
func (r *Ranges) Get(pod *v1.Pod, handler *rt.RuntimeHandler) (*rt.UserNamespace, error) {
	if !podspec.HasUserNamespace(pod) {
		return &rt.UserNamespace{Mode: rt.NamespaceMode_NODE}, nil
	}
	if !handler.GetFeatures().GetUserNamespaces() {
		who := "runtime"
		if handler.GetName() != "" {
			who = fmt.Sprintf("RuntimeClass handler %q", handler.GetName())
		}
		return nil, fmt.Errorf("can't set `spec.hostUsers: false`, %s does not support user namespaces", who)
	}
	ids, fresh, err := r.allocate(pod.UID)
	if err != nil {
		return nil, err
	}
	if fresh || r.fileMissing(pod.UID) {
		if err := writeCheckpoint(r.path(pod.UID), ids); err != nil {
			if fresh {
				r.Release(pod.UID)
			}
			return nil, err
		}
	}
	both := []*rt.IDMapping{{HostId: uint32(ids.first), Length: uint32(ids.length)}}
	return &rt.UserNamespace{Mode: rt.NamespaceMode_POD, Uids: both, Gids: both}, nil
}

// Adopt records the user namespace that the runtime reports for a pod's
// sandbox, which rebuilds a lost file. It is nearly free when nothing is new.
func (r *Ranges) Adopt(uid types.UID, running *rt.UserNamespace) error {
	if len(running.GetUids()) != 1 {
		return nil
	}
	ids := idRange{int64(running.Uids[0].GetHostId()), int64(running.Uids[0].GetLength())}
	r.mu.Lock()
	known := r.allocated[uid] == ids
	r.allocated[uid] = ids
	r.mu.Unlock()
	if known && !r.fileMissing(uid) {
		return nil
	}
	return writeCheckpoint(r.path(uid), ids)
}

// Release frees a pod's IDs. Call it once nothing of the pod runs.
func (r *Ranges) Release(uid types.UID) {
	r.mu.Lock()
	_, allocated := r.allocated[uid]
	r.mu.Unlock()
	if !allocated {
		return
	}
	// The file goes first, so that two files never name the same IDs.
	if err := os.Remove(r.path(uid)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		slog.Warn("Cannot remove a pod's user namespace file", "err", err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.allocated, uid)
}

func (r *Ranges) allocate(uid types.UID) (ids idRange, fresh bool, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if ids, ok := r.allocated[uid]; ok {
		return ids, false, nil
	}
	// A random start makes it unlikely that a pod gets IDs that another had just now.
	count := r.pool.length / r.idsPerPod
	start := rand.Int64N(count)
	taken := slices.Collect(maps.Values(r.allocated))
	for i := range count {
		ids = idRange{r.pool.first + (start+i)%count*r.idsPerPod, r.idsPerPod}
		if !slices.ContainsFunc(taken, ids.overlaps) {
			r.allocated[uid] = ids
			return ids, true, nil
		}
	}
	return idRange{}, false, fmt.Errorf("create user namespace: all %d ranges of host IDs are in use", count)
}

func (r *Ranges) fileMissing(uid types.UID) bool {
	_, err := os.Lstat(r.path(uid))
	return errors.Is(err, fs.ErrNotExist)
}

func (r *Ranges) path(uid types.UID) string {
	return filepath.Join(r.podsDir, string(uid), "userns")
}

type checkpoint struct {
	UIDs []mapping `json:"uidMappings"`
	GIDs []mapping `json:"gidMappings"`
}

type mapping struct {
	HostID      uint32 `json:"hostId"`
	ContainerID uint32 `json:"containerId"`
	Length      uint32 `json:"length"`
}

func readCheckpoint(path string) (idRange, error) {
	data, err := textfile.Read(path, maxFileSize)
	if err != nil {
		return idRange{}, err
	}
	var saved checkpoint
	if err := json.Unmarshal(data, &saved); err != nil {
		return idRange{}, fmt.Errorf("%s: %w", path, err)
	}
	if len(saved.UIDs) != 1 || !slices.Equal(saved.UIDs, saved.GIDs) {
		return idRange{}, fmt.Errorf("%s: want one mapping, the same for users and groups", path)
	}
	m := saved.UIDs[0]
	if m.ContainerID != 0 || m.HostID < defaultIDsPerPod || m.Length == 0 {
		return idRange{}, fmt.Errorf("%s: want the pod's IDs from 0 mapped to host IDs of %d or more", path, defaultIDsPerPod)
	}
	return idRange{int64(m.HostID), int64(m.Length)}, nil
}

func writeCheckpoint(path string, ids idRange) error {
	both := []mapping{{HostID: uint32(ids.first), Length: uint32(ids.length)}}
	data, _ := json.Marshal(checkpoint{UIDs: both, GIDs: both}) // it holds only numbers
	err := os.MkdirAll(filepath.Dir(path), 0o750)
	if err == nil {
		err = atomicfile.Write(path, data, 0o600)
	}
	if err != nil {
		return fmt.Errorf("record user namespace: %w", err)
	}
	return nil
}
