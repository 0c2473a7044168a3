package userns

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"keelson/internal/atomicfile"
	"keelson/internal/textfile"
)

// maxFileSize bounds each file that this package reads.
const maxFileSize = 16 << 20

type record struct {
	UIDs []mapping `json:"uidMappings"`
	GIDs []mapping `json:"gidMappings"`
}

type mapping struct {
	HostID      uint32 `json:"hostId"`
	ContainerID uint32 `json:"containerId"`
	Length      uint32 `json:"length"`
}

func readFile(path string) (idRange, error) {
	data, err := textfile.Read(path, maxFileSize)
	if err != nil {
		return idRange{}, err
	}
	var saved record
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

func writeFile(path string, ids idRange) error {
	both := []mapping{{HostID: uint32(ids.first), Length: uint32(ids.length)}}
	data, err := json.Marshal(record{UIDs: both, GIDs: both})
	if err == nil {
		err = os.MkdirAll(filepath.Dir(path), 0o750)
	}
	if err == nil {
		err = atomicfile.Write(path, data, 0o600)
	}
	if err != nil {
		return fmt.Errorf("record user namespace: %w", err)
	}
	return nil
}
