package volumes

import (
	"fmt"
	"path/filepath"
	"strings"

	"k8s.io/apimachinery/pkg/types"
)

// A kind is the name of the folder that holds a pod's volumes of one sort.
type kind string

const (
	kindConfigMap   kind = "kubernetes.io~configmap"
	kindSecret      kind = "kubernetes.io~secret"
	kindDownwardAPI kind = "kubernetes.io~downward-api"
	kindProjected   kind = "kubernetes.io~projected"
	kindEmptyDir    kind = "kubernetes.io~empty-dir"
	kindLocal       kind = "kubernetes.io~local-volume"
	kindNFS         kind = "kubernetes.io~nfs"
	kindCSI         kind = "kubernetes.io~csi"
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

func (l layout) volume(uid types.UID, k kind, name string) string {
	return l.pod(uid, volumesDir, string(k), name)
}

// readyFilesDir holds a folder for each scratch volume, with a file that says it is ready.
func (l layout) readyFilesDir(uid types.UID) string { return l.pod(uid, "plugins", string(kindEmptyDir)) }

func (l layout) readyFile(uid types.UID, k kind, name string) string {
	if k != kindEmptyDir {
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
	return filepath.Join(string(l), "plugins", string(kindLocal), devicesDir, name, string(uid))
}

// checkName refuses a name that would not be exactly one element of a path.
func checkName(what, name string) error {
	if name == "" || name == "." || name == ".." || strings.ContainsAny(name, "/\x00") {
		return fmt.Errorf("%s %q cannot name a folder", what, name)
	}
	return nil
}

func hasBackstep(path string) bool { return strings.Contains("/"+path+"/", "/../") }
