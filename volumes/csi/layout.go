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

// An volumeID names a volume as its driver knows it.
type volumeID struct{ driver, handle string }

func (i volumeID) uniqueName() v1.UniqueVolumeName {
	return v1.UniqueVolumeName(Plugin + "/" + i.driver + "^" + i.handle)
}

func (i volumeID) attachment(node string) string { return "csi-" + digest(i.handle+i.driver+node) }

func (i volumeID) plugin() string { return Plugin + ":" + i.driver }

func digest(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }

func checkDriverName(name string) error {
	if faults := validation.IsDNS1123Subdomain(strings.ToLower(name)); len(faults) > 0 {
		return fmt.Errorf("%q is not the name of a CSI driver: %s", name, faults[0])
	}
	return nil
}

// A podMount is one pod's hold on a volume. Its name is that of its folder or link.
type podMount struct {
	pod   types.UID
	name  string
	block bool
}

// A globalMount is what pods share of a volume. That of a raw device goes by its PersistentVolume's name.
type globalMount struct {
	volumeID
	device string
}

func (u podMount) globalMount(volume volumeID) globalMount {
	if u.block {
		return globalMount{volume, u.name}
	}
	return globalMount{volumeID: volume}
}

// A layout is the agent's root folder, and knows the paths beneath it.
type layout string

func (l layout) plugin(elements ...string) string {
	return filepath.Join(string(l), "plugins", Plugin, filepath.Join(elements...))
}

func (l layout) devices(elements ...string) string {
	return l.plugin("volumeDevices", filepath.Join(elements...))
}

// podPath is what a use leaves in its pod's folder: a folder with a record, or a link to a device.
func (l layout) podPath(u podMount) string {
	area := "volumes"
	if u.block {
		area = "volumeDevices"
	}
	return filepath.Join(string(l), "pods", string(u.pod), area, pluginDir, u.name)
}

// targetPath is where the driver publishes.
func (l layout) targetPath(u podMount) string {
	if u.block {
		return l.devices("publish", u.name, string(u.pod))
	}
	return filepath.Join(l.podPath(u), "mount")
}

// deviceBind is the bind mount by which a stock kubelet counts the pods of a raw device.
func (l layout) deviceBind(u podMount) string { return l.devices(u.name, "dev", string(u.pod)) }

// stagingPath is where the driver stages.
func (l layout) stagingPath(s globalMount) string {
	if s.device != "" {
		return l.devices("staging", s.device)
	}
	return filepath.Join(l.globalDataDir(s), "globalmount")
}

// globalDataDir is the folder of a stage's record.
func (l layout) globalDataDir(s globalMount) string {
	if s.device != "" {
		return l.devices(s.device, "data")
	}
	return l.plugin(s.driver, digest(s.handle))
}

// volumeData is the contents of a record.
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
func (l layout) linkDevice(u podMount) error { return disk.Symlink(l.targetPath(u), l.podPath(u)) }
