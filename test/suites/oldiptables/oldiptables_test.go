// Package oldiptables runs the tests of the code that calls iptables on Debian 11's programs.
//
// It needs root and apt, and no cluster. The packages are unpacked into the lab's
// cache, so the host's iptables and package lists stay as they are.
package oldiptables

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"keelson/test/harness/lab/programs"
	"keelson/test/harness/repo"
)

const suite, release = "bullseye", "v1.8.7"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func run(t *testing.T, dir string, command ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), command[0], command[1:]...)
	cmd.Dir = dir
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v:\n%s", strings.Join(command, " "), err, output)
	}
	return string(output)
}

// unpack returns a folder with the files of the suite's iptables and its libraries.
func unpack(t *testing.T) string {
	cache, err := programs.Open(programs.DefaultVersion, io.Discard)
	must(t, err)
	root, err := cache.Unpack(t.Context(), suite, "iptables", "libxtables12", "libip4tc2", "libip6tc2", "libnftnl11")
	must(t, err)
	return root
}

// putFirstInPath makes each name of the programs run the unpacked one, with its own libraries.
func putFirstInPath(t *testing.T, root string) {
	extensions, err := filepath.Glob(filepath.Join(root, "usr/lib/*/xtables"))
	if err != nil || len(extensions) != 1 {
		t.Fatalf("%s has the extensions in %v: %v", root, extensions, err)
	}
	folder := t.TempDir()
	for _, family := range []string{"iptables", "ip6tables"} {
		for variant, multi := range map[string]string{"": "nft", "-nft": "nft", "-legacy": "legacy"} {
			for _, verb := range []string{"", "-save", "-restore"} {
				script := fmt.Sprintf("#!/bin/sh\nLD_LIBRARY_PATH='%s' XTABLES_LIBDIR='%s' exec '%s/usr/sbin/xtables-%s-multi' %s \"$@\"\n",
					filepath.Dir(extensions[0]), extensions[0], root, multi, family+verb)
				must(t, os.WriteFile(filepath.Join(folder, family+variant+verb), []byte(script), 0o755))
			}
		}
	}
	t.Setenv("PATH", folder+":"+os.Getenv("PATH"))
}

func TestTheBackEndOnDebian11(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Fatal("needs root, to create network namespaces")
	}
	checkout, err := repo.Root()
	must(t, err)
	putFirstInPath(t, unpack(t))
	for _, program := range []string{"iptables-nft", "iptables-legacy"} {
		if version := run(t, checkout, program, "--version"); !strings.Contains(version, release) {
			t.Fatalf("%s is %s, want %s", program, version, release)
		}
	}
	output := run(t, checkout, "go", "test", "-count=1", "-timeout=15m", "-v", "./network/proxy/iptables", "./network/pod/hostrules")
	for _, variant := range []string{"nft", "legacy"} {
		if !strings.Contains(output, "--- PASS: TestBehaviour/"+variant) {
			t.Errorf("no packet was sent with the %s variant:\n%s", variant, output)
		}
	}
}
