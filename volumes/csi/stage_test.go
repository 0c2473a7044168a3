package csi

import (
	"slices"
	"testing"

	"github.com/moby/sys/mountinfo"
)

func TestOnlyAForeignMountOfTheSameFilesBlocksAnUnstage(t *testing.T) {
	const staging = "/root/plugins/kubernetes.io/csi/d/1/globalmount"
	at := func(path string, minor int, root string) *mountinfo.Info {
		return &mountinfo.Info{Mountpoint: path, Major: 8, Minor: minor, Root: root}
	}
	for name, row := range map[string]struct {
		mounts []*mountinfo.Info
		want   []string
	}{
		"a bind made by hand":          {[]*mountinfo.Info{at("/backup", 1, "/v")}, []string{"/backup"}},
		"another disk":                 {[]*mountinfo.Info{at("/backup", 2, "/v")}, nil},
		"the disk that it is part of":  {[]*mountinfo.Info{at("/", 1, "/")}, nil},
		"the root folder's other name": {[]*mountinfo.Info{at("/mnt"+staging, 1, "/v")}, nil},
		"another volume of the export": {[]*mountinfo.Info{at("/root/pods/b/mount", 1, "/v"), at("/root/plugins/kubernetes.io/csi/d/2/globalmount", 1, "/v")}, nil},
	} {
		if got := references(append(row.mounts, at(staging, 1, "/v")), staging); !slices.Equal(got, row.want) {
			t.Errorf("%s: got %q, want %q", name, got, row.want)
		}
	}
}
