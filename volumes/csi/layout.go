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
	kindDir    = "kubernetes.io~csi"
	recordName = "vol_data.json"
)

// An id names a volume as its driver knows it.
type id struct{ driver, handle string }

func (i id) uniqueName() v1.UniqueVolumeName {
	return v1.UniqueVolumeName(Plugin + "/" + i.driver + "^" + i.handle)
}

func (i id) attachment(node string) string { return "csi-" + digest(i.handle+i.driver+node) }

func (i id) plugin() string { return Plugin + ":" + i.driver }

func digest(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }

func checkDriverName(name string) error {
	if faults := validation.IsDNS1123Subdomain(strings.ToLower(name)); len(faults) > 0 {
		return fmt.Errorf("%q is not the name of a CSI driver: %s", name, faults[0])
	}
	return nil
}

// A use is one pod's hold on a volume. Its name is that of its folder or link.
type use struct {
	pod   types.UID
	name  string
	block bool
}

// A stage is what pods share of a volume. That of a raw device goes by its PersistentVolume's name.
type stage struct {
	id
	device string
}

func (u use) stage(volume id) stage {
	if u.block {
		return stage{volume, u.name}
	}
	return stage{id: volume}
}

// A layout is the agent's root folder, and knows the paths beneath it.
type layout string

func (l layout) plugin(elements ...string) string {
	return filepath.Join(string(l), "plugins", Plugin, filepath.Join(elements...))
}

func (l layout) devices(elements ...string) string {
	return l.plugin("volumeDevices", filepath.Join(elements...))
}

// trail is what a use leaves in its pod's folder: a folder with a record, or a link to a device.
func (l layout) trail(u use) string {
	area := "volumes"
	if u.block {
		area = "volumeDevices"
	}
	return filepath.Join(string(l), "pods", string(u.pod), area, kindDir, u.name)
}

// target is where the driver publishes.
func (l layout) target(u use) string {
	if u.block {
		return l.devices("publish", u.name, string(u.pod))
	}
	return filepath.Join(l.trail(u), "mount")
}

// deviceBind is the bind mount by which a stock kubelet counts the pods of a raw device.
func (l layout) deviceBind(u use) string { return l.devices(u.name, "dev", string(u.pod)) }

// staging is where the driver stages.
func (l layout) staging(s stage) string {
	if s.device != "" {
		return l.devices("staging", s.device)
	}
	return filepath.Join(l.stageRecord(s), "globalmount")
}

// stageRecord is the folder of a stage's record.
func (l layout) stageRecord(s stage) string {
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

func (d volumeData) id() id { return id{d.Driver, d.Handle} }

func readRecord(dir string) (volumeData, error) {
	var data volumeData
	path := filepath.Join(dir, recordName)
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

func writeRecord(dir string, data volumeData) error {
	if before, err := readRecord(dir); err == nil && before == data {
		return nil
	}
	text, err := json.Marshal(data)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(dir, disk.Private); err != nil {
		return err
	}
	return atomicfile.Write(filepath.Join(dir, recordName), append(text, '\n'), 0o644)
}

// link leaves the trail of a raw device.
func (l layout) link(u use) error {
	if err := os.MkdirAll(filepath.Dir(l.trail(u)), disk.Private); err != nil {
		return err
	}
	if err := os.Symlink(l.target(u), l.trail(u)); !os.IsExist(err) {
		return err
	}
	return nil
}
