package safepath

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestOnlyASmallRegularFileInsideIsRead(t *testing.T) {
	dir, _ := linkedOut(t)
	must(t, errors.Join(
		os.WriteFile(dir+"/file", []byte("text"), 0o600), os.Symlink("file", dir+"/link"), os.Symlink("loop", dir+"/loop"),
		os.WriteFile(dir+"/sparse", nil, 0o600), os.Truncate(dir+"/sparse", 1<<32), unix.Mkfifo(dir+"/pipe", 0o600),
	))
	const escapes, irregular = "leads outside", "not a regular file"
	cases := map[string]string{
		"file": "text<nil>", "link": "text<nil>", "absent": "no such file", "loop": "too many levels", "sparse": "limit of 4 bytes",
		"absolute/file": escapes, "relative/file": escapes, "../outside/file": escapes, "pipe": irregular, ".": irregular,
	}
	if unix.Mknod(dir+"/zero", unix.S_IFCHR|0o600, int(unix.Mkdev(1, 5))) == nil { // only root may
		cases["zero"] = irregular
	}
	for path, want := range cases {
		data, err := ReadFile(dir, path, 4)
		if got := fmt.Sprint(string(data), err); !strings.Contains(got, want) || err != nil && data != nil {
			t.Errorf("%s: got %q, want %q", path, got, want)
		}
	}
}
