package volumes

import (
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"keelson/volumes/internal/disk"
)

func TestAVolumeOfAnUnsupportedKindThatStockMountedIsUnmounted(t *testing.T) {
	f := newFixture(t)
	stage := f.root + "/plugins/kubernetes.io/iscsi/iface-default/target-lun-0"
	must(t, errors.Join(os.MkdirAll(stage, 0o755), unix.Mount("tmpfs", stage, "tmpfs", 0, "")))
	write(t, stage+"/rows", "kept")
	for _, uid := range []string{"a", "b"} {
		dir := f.root + "/pods/" + uid + "/volumes/kubernetes.io~iscsi/pv"
		must(t, errors.Join(os.MkdirAll(dir, 0o755), disk.Bind(stage, dir)))
	}
	link := f.root + "/pods/b/volumeDevices/kubernetes.io~fc/raw"
	must(t, errors.Join(os.MkdirAll(f.root+"/pods/b/volumeDevices/kubernetes.io~fc", 0o755), os.Symlink("/dev/null", link),
		disk.BindFile("/dev/null", f.root+"/plugins/kubernetes.io/fc/volumeDevices/wwn/b")))

	must(t, f.RemovePodDir("a"))
	wantText(t, stage+"/rows", "kept")
	f.remove("b")
}
