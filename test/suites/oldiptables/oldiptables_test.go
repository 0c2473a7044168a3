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
	root := filepath.Join(cache.Dir, "iptables-"+suite)
	if _, err := os.Stat(root); err == nil {
		return root
	}
	work := t.TempDir()
	mirror, _, _ := strings.Cut(run(t, work, "apt-get", "indextargets", "--no-release-info", "--format=$(REPO_URI)", "Identifier: Packages", "Release: bookworm"), "\n")
	source := fmt.Sprintf("deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] %s %s main\n", mirror, suite)
	must(t, os.WriteFile(filepath.Join(work, "sources.list"), []byte(source), 0o644))
	must(t, os.MkdirAll(filepath.Join(work, "lists/partial"), 0o755))
	apt := []string{"apt-get", "-o", "Dir::Etc::SourceList=" + work + "/sources.list", "-o", "Dir::Etc::SourceParts=-",
		"-o", "Dir::State::Lists=" + work + "/lists", "-o", "Dir::State::Status=/dev/null", "-o", "Dir::Cache=" + work, "-o", "Acquire::Languages=none"}
	run(t, work, append(apt, "update", "--error-on=any")...)
	run(t, work, append(apt, "download", "iptables", "libxtables12", "libip4tc2", "libip6tc2", "libnftnl11")...)
	packages, err := filepath.Glob(filepath.Join(work, "*.deb"))
	must(t, err)
	must(t, os.MkdirAll(cache.Dir, 0o755))
	for _, file := range packages {
		run(t, work, "dpkg-deb", "--extract", file, root+".partial")
	}
	must(t, os.Rename(root+".partial", root))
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
