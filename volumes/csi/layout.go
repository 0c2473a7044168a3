package csi

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"keelson/internal/atomicfile"
	"keelson/volumes/internal/disk"
)

const (
	pluginDir   = "kubernetes.io~csi"
	volDataFile = "vol_data.json"
)

// A volumeID identifies a volume by its driver and its volume handle.
type volumeID struct{ driver, handle string }

func (i volumeID) uniqueName() v1.UniqueVolumeName {
	return v1.UniqueVolumeName(Plugin + "/" + i.driver + "^" + i.handle)
}

func (i volumeID) attachment(node string) string { return "csi-" + digest(i.handle+i.driver+node) }

func (i volumeID) plugin() string { return Plugin + ":" + i.driver }

func digest(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }

func checkDriverName(name string) error {
	if problems := validation.IsDNS1123Subdomain(strings.ToLower(name)); len(problems) > 0 {
		return fmt.Errorf("%q is not the name of a CSI driver: %s", name, problems[0])
	}
	return nil
}

// A podMount identifies a volume as published for one pod. name is that of its directory, or of
// its symlink in block mode.
type podMount struct {
	pod   types.UID
	name  string
	block bool
}

// A globalMount identifies a volume as staged for all pods. For a raw block volume, device is the
// name of its PersistentVolume.
type globalMount struct {
	volumeID
	device string
}

func (m podMount) globalMount(volume volumeID) globalMount {
	if m.block {
		return globalMount{volume, m.name}
	}
	return globalMount{volumeID: volume}
}

// A layout is the agent's root directory. Its methods return the paths beneath it.
type layout string

func (l layout) plugin(elements ...string) string {
	return filepath.Join(string(l), "plugins", Plugin, filepath.Join(elements...))
}

func (l layout) devices(elements ...string) string {
	return l.plugin("volumeDevices", filepath.Join(elements...))
}

// podPath is the volume's entry in the pod's directory: a directory with vol_data.json, or a symlink to the device.
func (l layout) podPath(m podMount) string {
	area := "volumes"
	if m.block {
		area = "volumeDevices"
	}
	return filepath.Join(string(l), "pods", string(m.pod), area, pluginDir, m.name)
}

// targetPath is the target path of NodePublishVolume.
func (l layout) targetPath(m podMount) string {
	if m.block {
		return l.devices("publish", m.name, string(m.pod))
	}
	return filepath.Join(l.podPath(m), "mount")
}

// deviceBind is the bind mount by which a stock kubelet counts the pods of a raw device.
func (l layout) deviceBind(m podMount) string { return l.devices(m.name, "dev", string(m.pod)) }

// stagingPath is the staging path of NodeStageVolume.
func (l layout) stagingPath(g globalMount) string {
	if g.device != "" {
		return l.devices("staging", g.device)
	}
	return filepath.Join(l.globalDataDir(g), "globalmount")
}

// globalDataDir is the directory of a global mount's vol_data.json.
func (l layout) globalDataDir(g globalMount) string {
	if g.device != "" {
		return l.devices(g.device, "data")
	}
	return l.plugin(g.driver, digest(g.handle))
}

// volumeData is the contents of vol_data.json.
type volumeData struct {
	Attachment string `json:"attachmentID,omitempty"`
	Driver     string `json:"driverName"`
	Node       string `json:"nodeName,omitempty"`
	Context    string `json:"seLinuxMountContext,omitempty"`
	Name       string `json:"specVolID,omitempty"`
	Handle     string `json:"volumeHandle"`
	Lifecycle  string `json:"volumeLifecycleMode,omitempty"`
}

func (d volumeData) volumeID() volumeID { return volumeID{d.Driver, d.Handle} }

func readVolData(dir string) (volumeData, error) {
	var data volumeData
	path := filepath.Join(dir, volDataFile)
	text, err := os.ReadFile(path)
	if err != nil {
		return data, err
	}
	if err = json.Unmarshal(text, &data); err == nil && (data.Handle == "" || checkDriverName(data.Driver) != nil) {
		err = errors.New("it lacks a driverName or a volumeHandle")
	}
	if err != nil {
		return data, fmt.Errorf("read %s: %w", path, err)
	}
	return data, nil
}

func writeVolData(dir string, data volumeData) error {
	if before, err := readVolData(dir); err == nil && before == data {
		return nil
	}
	text, err := json.Marshal(data)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(dir, disk.Private); err != nil {
		return err
	}
	return atomicfile.Write(filepath.Join(dir, volDataFile), append(text, '\n'), 0o644)
}

// linkDevice creates the pod's symlink to a raw block device.
func (l layout) linkDevice(m podMount) error { return disk.Symlink(l.targetPath(m), l.podPath(m)) }
