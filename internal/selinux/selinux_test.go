package selinux

import (
	"os"
	"testing"
	"testing/fstest"

	"golang.org/x/sys/unix"
)

func TestWhenSELinuxIsEnabled(t *testing.T) {
	const service = "system_u:system_r:unconfined_service_t:s0\x00"
	for name, row := range map[string]struct {
		mount unix.Statfs_t
		own   string
		want  bool
	}{
		"with a policy":        {unix.Statfs_t{Type: unix.SELINUX_MAGIC}, service, true},
		"with no policy":       {unix.Statfs_t{Type: unix.SELINUX_MAGIC}, "kernel\x00", false},
		"in a container":       {unix.Statfs_t{Type: unix.SELINUX_MAGIC, Flags: unix.ST_RDONLY}, service, false},
		"with an empty folder": {unix.Statfs_t{Type: unix.SYSFS_MAGIC}, "unconfined\n", false},
	} {
		if got := isEnabled(row.mount, []byte(row.own)); got != row.want {
			t.Errorf("%s: %t", name, got)
		}
	}
}

func TestTheFileContextIsThatOfTheConfiguredPolicy(t *testing.T) {
	dir := t.TempDir()
	if got := FileContext(dir); got != SharedLabel {
		t.Errorf("with no configuration: %s", got)
	}
	if err := os.CopyFS(dir, fstest.MapFS{
		"config":                         {Data: []byte("# SELINUXTYPE=targeted\nSELINUX=enforcing\nSELINUXTYPE=mcs\n")},
		"targeted/contexts/lxc_contexts": {Data: []byte(`file = "system_u:object_r:other_t:s0"`)},
		"mcs/contexts/lxc_contexts":      {Data: []byte("ro_file = \"system_u:object_r:cache_t:s0\"\nfile = \"system_u:object_r:data_t:s0\"\n")},
	}); err != nil {
		t.Fatal(err)
	}
	if got := FileContext(dir); got != "system_u:object_r:data_t:s0" {
		t.Errorf("got %s", got)
	}
}
