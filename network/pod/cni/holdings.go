package cni

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/libcni"
)

// A holder is one interface of one sandbox.
type holder struct{ network, id, ifName string }

// A holding is what the disk shows a holder to have: a record, leases, or both.
type holding struct {
	record *libcni.NetworkAttachment
	// leases are the paths of host-local's files, each named for its address.
	leases []string
	// written is when the newest of these files was.
	written time.Time
}

// holdings returns what CRI sandboxes, past and present, hold in a network.
// records are those of every program on the machine.
func holdings(state string, network *libcni.NetworkConfigList, records []*libcni.NetworkAttachment) (map[holder]*holding, error) {
	found, foreign := map[holder]*holding{}, map[string]bool{}
	note := func(who holder, file string) *holding {
		if found[who] == nil {
			found[who] = &holding{}
		}
		written := time.Now()
		if info, err := os.Stat(file); err == nil {
			written = info.ModTime()
		}
		if written.After(found[who].written) {
			found[who].written = written
		}
		return found[who]
	}
	for _, r := range records {
		if !madeByCRI(r) {
			foreign[r.ContainerID] = true
		} else if r.Network == network.Name {
			note(holder{r.Network, r.ContainerID, r.IfName}, filepath.Join(state, "results", r.Network+"-"+r.ContainerID+"-"+r.IfName)).record = r
		}
	}
	dir := leaseDir(state, network)
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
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
			h := note(holder{network.Name, id, cmp.Or(ifName, "eth0")}, file)
			h.leases = append(h.leases, file)
		}
	}
	return found, nil
}

// madeByCRI tells a sandbox's record from those of nerdctl, ctr and Podman.
// Podman names a pod too, but has no UID to give.
func madeByCRI(record *libcni.NetworkAttachment) bool {
	return slices.Contains(record.CniArgs, [2]string{"K8S_POD_INFRA_CONTAINER_ID", record.ContainerID}) &&
		slices.ContainsFunc(record.CniArgs, func(arg [2]string) bool { return arg[0] == "K8S_POD_UID" && arg[1] != "" })
}

// isSandboxID is false for other clients of containerd, which put their namespace first.
func isSandboxID(id string) bool { return len(id) == 64 && strings.Trim(id, "0123456789abcdef") == "" }

// leaseDir does not ask whether the network names host-local, since Flannel and others call it unnamed.
func leaseDir(state string, network *libcni.NetworkConfigList) string {
	var dir string
	for _, plugin := range network.Plugins {
		dir = cmp.Or(dir, ipamOf(plugin).DataDir)
	}
	return filepath.Join(cmp.Or(dir, filepath.Join(state, "networks")), network.Name)
}

// release runs DEL for a holder that the runtime does not know.
func (h *holding) release(ctx context.Context, plugins *libcni.CNIConfig, network *libcni.NetworkConfigList, who holder) error {
	if who.id == "" {
		return h.removeEmptyLeases()
	}
	arguments := &libcni.RuntimeConf{ContainerID: who.id, IfName: who.ifName}
	if h.record != nil {
		network, arguments = asAdded(h.record, network)
	}
	// Without a record, a plugin may refuse for want of the pod's name. With one, a
	// failure may mean that an interface still has the address.
	if err := plugins.DelNetworkList(ctx, network, arguments); err != nil && h.record != nil {
		return err
	}
	// A plugin that has lost its own note of the sandbox does not pass DEL on to host-local.
	for _, file := range h.leases {
		if text, err := os.ReadFile(file); err != nil || !strings.HasPrefix(string(text), who.id) {
			continue
		}
		// host-local wants a range, though DEL does not use it.
		text, err := json.Marshal(struct {
			Type string `json:"type"`
			IPAM ipam   `json:"ipam"`
		}{"host-local", ipam{"host-local", filepath.Dir(filepath.Dir(file)), "192.0.2.0/24"}})
		if err != nil {
			return err
		}
		plugin, err := libcni.NetworkPluginConfFromBytes(text)
		if err != nil {
			return err
		}
		alone := &libcni.NetworkConfigList{Name: who.network, CNIVersion: "0.3.1", Plugins: []*libcni.PluginConfig{plugin}}
		if err := plugins.DelNetworkList(ctx, alone, &libcni.RuntimeConf{ContainerID: who.id, IfName: who.ifName}); err != nil {
			return err
		}
	}
	return nil
}

// removeEmptyLeases frees addresses that no DEL can, since their files name nobody.
func (h *holding) removeEmptyLeases() (err error) {
	for _, file := range h.leases {
		if info, gone := os.Stat(file); gone == nil && info.Size() == 0 {
			err = errors.Join(err, os.Remove(file))
		}
	}
	return err
}
