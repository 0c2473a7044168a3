package iptables_test

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"keelson/internal/ipfamily"
	"keelson/internal/xtables"
	"keelson/network/proxy/dataplanetest"
	"keelson/network/proxy/iptables"
	"keelson/network/proxy/service"
)

// wrap has a shell command run before each of the IPv4 programs with these suffixes.
func (n node) wrap(t *testing.T, before string, suffixes ...string) {
	folder := t.TempDir()
	for _, suffix := range suffixes {
		name := "iptables" + suffix
		program, err := exec.LookPath(name)
		must(t, err)
		must(t, os.WriteFile(filepath.Join(folder, name), []byte("#!/bin/sh\n"+before+"\nexec "+program+" \"$@\"\n"), 0o755))
	}
	must(t, os.Setenv("PATH", folder+":"+os.Getenv("PATH"))) // the process is this test's alone
}

func TestFewProgramsAreRun(t *testing.T) {
	onEachVariant(t, func(t *testing.T, n node) {
		log := filepath.Join(t.TempDir(), "runs")
		n.wrap(t, `echo "$0 $*" >>'`+log+`'`, "", "-save", "-restore")
		runs := func(step string, want int, do func() error) {
			must(t, os.WriteFile(log, nil, 0o600))
			must(t, do())
			if got := readFile(t, log); strings.Count(got, "\n") != want {
				t.Errorf("%s should run %d programs, and ran:\n%s", step, want, got)
			}
		}
		dataplane := iptables.New(dataplanetest.Settings())
		runs("a full sync", 3, func() error { return dataplane.Replace(t.Context(), []service.Frontend{web(1, 3)}) })
		runs("the first check", 1, func() error { return dataplane.Check(t.Context()) })
		runs("the next check", 0, func() error { return dataplane.Check(t.Context()) })
		runs("a scrape", map[string]int{"nft": 0, "legacy": 1}[n.variant], func() error {
			_, err := dataplane.Stats().InvalidDropped.Read(t.Context())
			return err
		})
	})
}

func TestAHeldLockGivesErrBusyInBoundedTime(t *testing.T) {
	t.Parallel()
	if !dataplanetest.InNode(t) {
		return
	}
	newNode(t, "legacy")
	if _, err := xtables.Probe(t.Context(), ipfamily.IPv4); err != nil {
		t.Skip(err)
	}
	lock, err := os.Create(os.Getenv("XTABLES_LOCKFILE")) // InNode gives each test its own
	must(t, err)
	defer func() { _ = lock.Close() }()
	must(t, syscall.Flock(int(lock.Fd()), syscall.LOCK_EX))
	ctx, cancel := context.WithTimeout(t.Context(), dataplanetest.Timeout)
	defer cancel()
	if err := iptables.Supported(ctx); !errors.Is(err, xtables.ErrBusy) || ctx.Err() != nil {
		t.Errorf("got %v, want iptables to give up on the lock by itself", err)
	}
}

func TestATableThatCannotBePrintedBlocksNoOther(t *testing.T) {
	onEachVariant(t, func(t *testing.T, n node) {
		// It fails after the tables that it can print, unless it is asked for one of those.
		n.wrap(t, `if [ $# = 0 ]; then "$0" -t nat; echo "Can't find library for target" >&2; exit 1; fi`, "-save")
		dataplane := n.open(dataplanetest.Settings())
		for range 2 {
			must(t, dataplane.Replace(t.Context(), []service.Frontend{web(1, 3)}))
			must(t, dataplane.Check(t.Context()))
		}
		must(t, dataplane.Cleanup(t.Context()))
		if left := n.dump(t); left != "" {
			t.Errorf("Cleanup left:\n%s", left)
		}
	})
}
