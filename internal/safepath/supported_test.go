package safepath

import (
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestAnOldStatxIsNamed(t *testing.T) {
	if err := Supported(); err != nil {
		t.Fatal(err)
	}
	for want, stat := range map[string]unix.Statx_t{
		"STATX_ATTR_MOUNT_ROOT": {Mask: unix.STATX_BASIC_STATS, Attributes_mask: unix.STATX_ATTR_AUTOMOUNT},
		"STATX_MNT_ID":          {Mask: unix.STATX_BASIC_STATS, Attributes_mask: unix.STATX_ATTR_MOUNT_ROOT},
	} {
		if err := checkStatx(&stat); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "Linux 5.8") {
			t.Errorf("without %s: %v", want, err)
		}
	}
}
