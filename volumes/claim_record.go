package volumes

import (
	"encoding/json"
	"os"
	"path/filepath"

	"keelson/volumes/internal/disk"
)

// A claimRecord is the on-disk copy of a claim's mountedVolume. It lets containers restart on a
// volume that is still mounted when the agent has restarted and cannot read the claim.
type claimRecord struct {
	Claim    string   `json:"claim"`
	Name     string   `json:"name"`
	Path     string   `json:"path"`
	Mounts   []string `json:"mounts,omitempty"`
	Device   bool     `json:"device,omitempty"`
	ReadOnly bool     `json:"readOnly,omitempty"`
	Relabel  bool     `json:"relabel,omitempty"`
	OnHost   bool     `json:"onHost,omitempty"`
	Group    *int64   `json:"group,omitempty"`
}

// writeClaimRecord does not fsync: the record is valid only while the mounts exist, and they do not survive a reboot.
func writeClaimRecord(path string, ready *mountedVolume) error {
	data, err := json.Marshal(claimRecord{
		Claim: ready.claim, Name: ready.name, Path: ready.path, Mounts: ready.mounts,
		Device: ready.device, ReadOnly: ready.readOnly, Relabel: ready.relabel, OnHost: ready.onHost, Group: ready.group,
	})
	if err != nil {
		return err
	}
	ready.metadata = append(ready.metadata, metadataFile{path, data})
	if err := os.MkdirAll(filepath.Dir(path), disk.Private); err != nil {
		return err
	}
	return os.WriteFile(path, data, 0o640)
}

// readClaimRecord returns the volume that a record describes, or nil unless it is still mounted.
func readClaimRecord(path string) *mountedVolume {
	var c claimRecord
	data, err := os.ReadFile(path)
	if err != nil || json.Unmarshal(data, &c) != nil {
		return nil
	}
	ready := &mountedVolume{
		claim: c.Claim, name: c.Name, path: c.Path, mounts: c.Mounts, reconstructed: true, metadata: []metadataFile{{path, data}},
		device: c.Device, readOnly: c.ReadOnly, relabel: c.Relabel, onHost: c.OnHost, group: c.Group,
	}
	if len(c.Mounts) == 0 && !c.OnHost || !ready.isMounted() {
		return nil
	}
	return ready
}
