package cni

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// An attachmentID identifies one interface of one sandbox in one network.
type attachmentID struct{ network, id, ifName string }

// An allocation is what is on disk for one attachment: libcni's cached record, host-local's leases, or both.
type allocation struct {
	record *libcni.NetworkAttachment
	// leases are the paths of host-local's files, each named for its address.
	leases []string
	// written is the modification time of the newest of these files.
	written time.Time
}

type allocations map[attachmentID]*allocation

// read adds the allocations of CRI sandboxes in a network, whether or not the sandboxes still exist.
// records are libcni's cached attachments, of every program on the machine.
func (found allocations) read(state string, network *libcni.NetworkConfigList, records []*libcni.NetworkAttachment) error {
	foreign := map[string]bool{}
	add := func(key attachmentID, file string) *allocation {
		if found[key] == nil {
			found[key] = &allocation{}
		}
		written := time.Now()
		if info, err := os.Stat(file); err == nil {
			written = info.ModTime()
		}
		if written.After(found[key].written) {
			found[key].written = written
		}
		return found[key]
	}
	for _, r := range records {
		if !madeByCRI(r) {
			foreign[r.ContainerID] = true
		} else if r.Network == network.Name {
			add(attachmentID{r.Network, r.ContainerID, r.IfName}, filepath.Join(state, "results", r.Network+"-"+r.ContainerID+"-"+r.IfName)).record = r
		}
	}
	dir := leaseDir(state, network)
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, entry := range entries {
		if _, err := netip.ParseAddr(entry.Name()); err != nil || !entry.Type().IsRegular() {
			continue
		}
		file := filepath.Join(dir, entry.Name())
		text, err := os.ReadFile(file)
		if err != nil {
			continue // it has just been released
		}
		// Old versions of host-local wrote no interface. A power cut can leave the file empty.
		id, ifName, _ := strings.Cut(strings.TrimSpace(string(text)), "\r\n")
		if isSandboxID(id) && !foreign[id] || id == "" {
			a := add(attachmentID{network.Name, id, cmp.Or(ifName, "eth0")}, file)
			a.leases = append(a.leases, file)
		}
	}
	return nil
}

// madeByCRI tells a sandbox's record from those of nerdctl, ctr and Podman.
// Podman names a pod too, but has no UID to give.
func madeByCRI(record *libcni.NetworkAttachment) bool {
	return slices.Contains(record.CniArgs, [2]string{"K8S_POD_INFRA_CONTAINER_ID", record.ContainerID}) &&
		slices.ContainsFunc(record.CniArgs, func(arg [2]string) bool { return arg[0] == "K8S_POD_UID" && arg[1] != "" })
}

// isSandboxID is false for other clients of containerd, which put their namespace first.
func isSandboxID(id string) bool { return len(id) == 64 && strings.Trim(id, "0123456789abcdef") == "" }

// leaseDir returns host-local's directory for a network. It does not check that the network names host-local, since
// Flannel and others delegate to it implicitly.
func leaseDir(state string, network *libcni.NetworkConfigList) string {
	for _, plugin := range network.Plugins {
		var config struct{ IPAM struct{ DataDir string } }
		// Another plugin's fields may have other types.
		if _ = json.Unmarshal(plugin.Bytes, &config); config.IPAM.DataDir != "" {
			return filepath.Join(config.IPAM.DataDir, network.Name)
		}
	}
	return filepath.Join(state, "networks", network.Name)
}

// release runs DEL for an attachment whose sandbox the runtime does not know.
func (a *allocation) release(ctx context.Context, plugins *libcni.CNIConfig, network *libcni.NetworkConfigList, key attachmentID) error {
	if key.id == "" {
		return a.removeEmptyLeases()
	}
	arguments := &libcni.RuntimeConf{ContainerID: key.id, IfName: key.ifName}
	if a.record != nil {
		network, arguments = asAdded(a.record, network)
	}
	// Without a record, a plugin may fail because the pod's name is missing, so the error is ignored. With one, a
	// failure may mean that an interface still has the address.
	if err := plugins.DelNetworkList(ctx, network, arguments); err != nil && a.record != nil {
		return err
	}
	// A plugin that has lost its own state for the sandbox does not pass DEL on, so host-local is called directly.
	for _, file := range a.leases {
		if text, err := os.ReadFile(file); err != nil || !strings.HasPrefix(string(text), key.id) {
			continue
		}
		// host-local wants a range, though DEL does not use it.
		ipam := map[string]string{"type": "host-local", "dataDir": filepath.Dir(filepath.Dir(file)), "subnet": "192.0.2.0/24"}
		text, _ := json.Marshal(map[string]any{"type": "host-local", "ipam": ipam}) // it holds only strings
		plugin := &libcni.PluginConfig{Network: &types.PluginConf{Type: "host-local"}, Bytes: text}
		hostLocalOnly := &libcni.NetworkConfigList{Name: key.network, CNIVersion: "0.3.1", Plugins: []*libcni.PluginConfig{plugin}}
		if err := plugins.DelNetworkList(ctx, hostLocalOnly, &libcni.RuntimeConf{ContainerID: key.id, IfName: key.ifName}); err != nil {
			return err
		}
	}
	return nil
}

// removeEmptyLeases deletes lease files that name no sandbox, which no DEL can free.
func (a *allocation) removeEmptyLeases() (err error) {
	for _, file := range a.leases {
		if info, statErr := os.Stat(file); statErr == nil && info.Size() == 0 {
			err = errors.Join(err, os.Remove(file))
		}
	}
	return err
}

// HasPods reports whether a sandbox that is ready holds an address from host-local in the named network.
func HasPods(ctx context.Context, runtime Runtime, network string) (bool, error) {
	found := allocations{}
	if err := found.read(stateDir, &libcni.NetworkConfigList{Name: network}, nil); err != nil || len(found) == 0 {
		return false, err
	}
	isReady, err := listSandboxes(ctx, runtime)
	if err != nil {
		return false, fmt.Errorf("ask the runtime which pods are on network %q: %w", network, err)
	}
	return slices.ContainsFunc(slices.Collect(maps.Keys(found)), func(key attachmentID) bool { return isReady[key.id] }), nil
}

// listSandboxes returns the ID of each sandbox that the runtime has, and whether it is ready.
func listSandboxes(ctx context.Context, runtime Runtime) (map[string]bool, error) {
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	reply, err := runtime.ListPodSandbox(ctx, &rt.ListPodSandboxRequest{})
	isReady := map[string]bool{}
	for _, sandbox := range reply.GetItems() {
		isReady[sandbox.GetId()] = sandbox.GetState() == rt.PodSandboxState_SANDBOX_READY
	}
	return isReady, err
}
