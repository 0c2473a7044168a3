package volumes

import (
	"fmt"
	"path/filepath"
	"strings"

	"k8s.io/apimachinery/pkg/types"
)

// The subdirectories of a pod's directory that this package owns.
const (
	volumesDir  = "volumes"
	devicesDir  = "volumeDevices"
	subPathsDir = "volume-subpaths"
	claimsDir   = "keelson_claims"
)

// A layout is the agent's root directory. Its methods return the paths beneath it.
type layout string

func (l layout) pods() string { return filepath.Join(string(l), "pods") }

func (l layout) pod(uid types.UID, elements ...string) string {
	return filepath.Join(l.pods(), string(uid), filepath.Join(elements...))
}

func (l layout) volume(uid types.UID, plugin pluginName, name string) string {
	return l.pod(uid, volumesDir, plugin.dir(), name)
}

// readyFilesDir has a directory for each emptyDir and projection, with a file that marks the volume as initialized.
func (l layout) readyFilesDir(uid types.UID) string {
	return l.pod(uid, "plugins", emptyDirPlugin.dir())
}

func (l layout) readyFile(uid types.UID, plugin pluginName, name string) string {
	if plugin != emptyDirPlugin {
		name = "wrapped_" + name
	}
	return filepath.Join(l.readyFilesDir(uid), name, "ready")
}

// localGlobalMount is where the file system on a local volume's device is mounted once for all pods.
func (l layout) localGlobalMount(name string) string {
	return filepath.Join(string(l), "plugins", "kubernetes.io", "local-volume", "mounts", name)
}

// localDeviceBind is the bind mount that marks a local block device as in use by a pod.
func (l layout) localDeviceBind(uid types.UID, name string) string {
	return filepath.Join(string(l), "plugins", localPlugin.dir(), devicesDir, name, string(uid))
}

// checkName refuses a name that would not be exactly one element of a path.
func checkName(what, name string) error {
	if name == "" || name == "." || name == ".." || strings.ContainsAny(name, "/\x00") {
		return fmt.Errorf("%s %q cannot name a folder", what, name)
	}
	return nil
}

func hasBackstep(path string) bool { return strings.Contains("/"+path+"/", "/../") }

// A volumeDir identifies a volume by its path, <pod>/<area>/<plugin>/<name>. area is volumesDir or devicesDir.
type volumeDir struct {
	pod    types.UID
	area   string
	plugin pluginName
	name   string
}

func (l layout) path(d volumeDir) string { return l.pod(d.pod, d.area, d.plugin.dir(), d.name) }
