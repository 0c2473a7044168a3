package volumes

import (
	"fmt"
	"path/filepath"
	"strings"

	"k8s.io/apimachinery/pkg/types"
)

// The folders of a pod that belong to this package.
const (
	volumesDir  = "volumes"
	devicesDir  = "volumeDevices"
	subPathsDir = "volume-subpaths"
	claimsDir   = "keelson_claims"
)

// A layout is the agent's root folder, and knows the paths beneath it.
type layout string

func (l layout) pods() string { return filepath.Join(string(l), "pods") }

func (l layout) pod(uid types.UID, elements ...string) string {
	return filepath.Join(l.pods(), string(uid), filepath.Join(elements...))
}

func (l layout) volume(uid types.UID, plugin pluginName, name string) string {
	return l.pod(uid, volumesDir, plugin.dir(), name)
}

// readyFilesDir holds a folder for each scratch volume, with a file that says it is ready.
func (l layout) readyFilesDir(uid types.UID) string {
	return l.pod(uid, "plugins", emptyDirPlugin.dir())
}

func (l layout) readyFile(uid types.UID, plugin pluginName, name string) string {
	if plugin != emptyDirPlugin {
		name = "wrapped_" + name
	}
	return filepath.Join(l.readyFilesDir(uid), name, "ready")
}

// localGlobalMount is where the file system on a local volume's device is mounted for all pods.
func (l layout) localGlobalMount(name string) string {
	return filepath.Join(string(l), "plugins", "kubernetes.io", "local-volume", "mounts", name)
}

// localDeviceBind is where a pod's use of a raw local device is recorded, as a bind mount.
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
