package node

import (
	"encoding/json"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
)

// readPluginResources lists the resources that device plugins gave a kubelet on
// this machine. The kubelet keeps its checkpoint there whatever its root folder.
func (h host) readPluginResources() []v1.ResourceName {
	var checkpoint struct {
		Data struct {
			RegisteredDevices map[v1.ResourceName]json.RawMessage
		}
	}
	// Most machines have no checkpoint, and a damaged one names no resource.
	_ = json.Unmarshal([]byte(h.first("var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")), &checkpoint)
	return slices.Sorted(maps.Keys(checkpoint.Data.RegisteredDevices))
}

// withholdDevices makes none of those resources allocatable. The Node still lists
// them after a takeover, and a pod that was admitted would run without its device.
func withholdDevices(allocatable v1.ResourceList, names []v1.ResourceName) {
	for _, name := range names {
		if _, listed := allocatable[name]; listed {
			allocatable[name] = count(0)
		}
	}
}
