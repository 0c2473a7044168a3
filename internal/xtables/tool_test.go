package xtables

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"keelson/internal/ipfamily"
)

// fakeIPTables puts a shell script first in PATH as iptables, and returns its path.
func fakeIPTables(t *testing.T, script string) string {
	path := filepath.Join(t.TempDir(), "iptables")
	if err := os.WriteFile(path, []byte("#!/bin/sh\n"+script+"\n"), 0o755); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", filepath.Dir(path)+":"+os.Getenv("PATH"))
	return path
}

// Open reads the variant from an unexported field of go-iptables, which a new release could rename.
func TestTheVariantIsReadFromTheVersion(t *testing.T) {
	for version, nft := range map[string]bool{"v1.6.2": false, "v1.8.7 (legacy)": false, "v1.8.7 (nf_tables)": true} {
		fakeIPTables(t, "echo 'iptables "+version+"'")
		if tool, err := Open(t.Context(), ipfamily.IPv4); err != nil || tool.nft != nft {
			t.Errorf("%s: got %+v, %v", version, tool, err)
		}
	}
}

func TestAFailureKeepsItsOutputAndItsKind(t *testing.T) {
	for _, c := range []struct {
		stderr, end string
		kind        error
	}{
		{"Another app is currently holding the xtables lock", "exit 4", ErrBusy},
		{"out of memory", "kill -9 $$", ErrBusy},
		{"Table does not exist (do you need to insmod?)", "exit 3", ErrAbsent},
		{"Permission denied (you must be root)", "exit 4", nil},
		{"cannot open lock file: No such file or directory", "exit 1", nil},
	} {
		// The first fails the version, and the second the probe of the nat table.
		for _, before := range []string{"", `if [ "$1" = --version ]; then echo "iptables v1.8.9 (legacy)"; exit; fi`} {
			if before == "" && c.kind == ErrAbsent {
				continue
			}
			fakeIPTables(t, before+"\necho '"+c.stderr+"' >&2; "+c.end)
			_, err := Probe(t.Context(), ipfamily.IPv4)
			if err == nil || !strings.HasSuffix(err.Error(), ": "+c.stderr) ||
				errors.Is(err, ErrBusy) != (c.kind == ErrBusy) || errors.Is(err, ErrAbsent) != (c.kind == ErrAbsent) {
				t.Errorf("got %v, want %q and %v", err, c.stderr, c.kind)
			}
		}
	}
}

func TestTheWaitForTheLockIsBounded(t *testing.T) {
	fakeIPTables(t, `case "$*" in --version) echo "iptables v1.8.9 (legacy)" ;; *"--wait 5") ;; *) exit 1 ;; esac`)
	if _, err := Probe(t.Context(), ipfamily.IPv4); err != nil {
		t.Error(err)
	}
}

func TestAHungProgramBlocksNoCallerAndDoesNotPileUp(t *testing.T) {
	path := fakeIPTables(t, `echo >>"$0.runs"; while [ -e "$0" ]; do sleep 0.05; done`)
	for range 3 * maxCalls {
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		if _, err := Open(ctx, ipfamily.IPv4); !errors.Is(err, ErrBusy) || !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %v, want a timeout that may be retried", err)
		}
		cancel()
	}
	if runs, _ := os.ReadFile(path + ".runs"); len(runs) > maxCalls {
		t.Errorf("%d processes were started, want at most %d", len(runs), maxCalls)
	}

	fakeIPTables(t, "echo 'iptables v1.8.9 (legacy)'")
	if err := os.Remove(path); err != nil { // which ends the hung processes
		t.Fatal(err)
	}
	if _, err := Open(t.Context(), ipfamily.IPv4); err != nil {
		t.Errorf("after the processes ended: %v", err)
	}
}
