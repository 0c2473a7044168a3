package takeover

import (
	"context"
	"errors"
	"io"
	"os"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// A fakeSystemd runs one unit, for a node with no API server. A restart uses the files of the last reload.
type fakeSystemd struct {
	host
	t            *testing.T
	unit, loaded string
	pid          int
	// crashing makes Keelson end at once, and onRestart is called after each start.
	crashing  bool
	onRestart func()
	// policiesRemovedAt is the start that was running when the table of network policies was removed.
	policiesRemovedAt int
}

func newFakeSystemd(t *testing.T) *fakeSystemd {
	dir := t.TempDir()
	t.Chdir(dir) // restores what the checks change
	must(t, write(dir+"/kubelet", ""))
	must(t, os.Chmod(dir+"/kubelet", 0o700))
	f := &fakeSystemd{t: t, unit: "[Service]\nExecStart=" + dir + "/kubelet --healthz-port=0\n", onRestart: func() {}}
	f.host = host{program: "/usr/bin/keelson", proc: dir + "/proc", dropIn: dir + "/unit.d/zz-keelson.conf", proxyFile: dir + "/proxy.yaml", backup: dir + "/spare", systemctl: f.call, minHealthy: time.Second}
	f.removePolicies = func(context.Context) error {
		f.policiesRemovedAt = f.pid
		return nil
	}
	must(t, write(f.proc+"/self/exe", "the program"))
	must(t, f.restart(context.Background()))
	return f
}

func (f *fakeSystemd) call(_ context.Context, args ...string) (string, error) {
	text := f.unit
	if more, err := os.ReadFile(f.dropIn); err == nil {
		text += "# " + dropInFile + "\n" + string(more)
	}
	switch args[0] {
	case "cat":
		return text, nil
	case "show":
		return strconv.Itoa(f.pid), nil
	case "daemon-reload":
		f.loaded = text
	case "restart":
		defer f.onRestart()
		f.pid++
		starts := strings.Split(f.loaded, "ExecStart=")
		line, _, _ := strings.Cut(starts[len(starts)-1], "\n")
		if !f.crashing || !strings.HasPrefix(line, f.program) {
			return "", write(f.proc+"/"+strconv.Itoa(f.pid)+"/cmdline", strings.ReplaceAll(line, " ", "\x00")+"\x00")
		}
	}
	return "", nil
}

func (f *fakeSystemd) install(ctx context.Context, dryRun bool) error {
	s := &survey{host: f.host, options: options{dryRun: dryRun, timeout: time.Minute}}
	if !s.findKubelet(ctx) || !s.checkConfig() {
		f.t.Fatal(s.Findings)
	}
	return s.install(ctx, io.Discard)
}

func (f *fakeSystemd) uninstall(dryRun bool) error {
	return uninstall(context.Background(), f.host, options{dryRun: dryRun, timeout: time.Minute}, io.Discard)
}

func (f *fakeSystemd) expect(program string, starts int) {
	f.t.Helper()
	running := f.mainProcess(context.Background())
	if !strings.HasSuffix(running.program, program) || f.pid != starts || exists(f.dropIn) != (program == "keelson") || exists(f.backup) != exists(f.dropIn) {
		f.t.Fatalf("start %d runs %q, with a drop-in: %t; want start %d of %s", f.pid, running.program, exists(f.dropIn), starts, program)
	}
}

func TestEachCommandRestartsTheUnitOnceHoweverOftenItRuns(t *testing.T) {
	f := newFakeSystemd(t)
	synctest.Test(t, func(t *testing.T) {
		must(t, f.install(t.Context(), true))
		f.expect("kubelet", 1)
		must(t, errors.Join(f.install(t.Context(), false), f.install(t.Context(), false), f.uninstall(true)))
		f.expect("keelson", 2)
		must(t, errors.Join(f.uninstall(false), f.uninstall(false)))
		f.expect("kubelet", 3)
		if f.policiesRemovedAt != 3 {
			t.Errorf("the table of network policies was removed during start %d, want once stock runs", f.policiesRemovedAt)
		}
	})
}

func TestUninstallRefusesAFlagThatStockLacksAndLeavesNoSecrets(t *testing.T) {
	f := newFakeSystemd(t)
	root := t.TempDir()
	stock := strings.TrimSpace(f.unit) + " --root-dir=" + root
	must(t, write(root+"/keelson_offline/secret", "hidden"))
	synctest.Test(t, func(t *testing.T) {
		f.unit = stock + "\n"
		must(t, f.install(t.Context(), false))
		for flag, value := range map[string]string{"--offline-restart": "true", "--kubernetes-release": "1.35"} {
			f.unit = stock + " " + flag + "=" + value + "\n"
			if err := f.uninstall(false); err == nil || !strings.Contains(err.Error(), flag) {
				t.Errorf("with %s: got %v", flag, err)
			}
		}
		f.unit = stock + "\n"
		must(t, f.uninstall(false))
		if exists(root + "/keelson_offline") {
			t.Error("the offline copy is still there")
		}
	})
}

func TestInstallGoesBackAfterACrashOrAnInterruption(t *testing.T) {
	for _, crashing := range []bool{true, false} {
		f := newFakeSystemd(t)
		synctest.Test(t, func(t *testing.T) {
			ctx, interrupt := context.WithCancel(t.Context())
			defer interrupt()
			if f.crashing = crashing; !crashing {
				f.onRestart = interrupt
			}
			if err := f.install(ctx, false); err == nil || !strings.Contains(err.Error(), "back on stock") {
				t.Errorf("got %v", err)
			}
			f.expect("kubelet", 3)
		})
	}
}

func TestInstallFinishesOneThatWasKilledBeforeItsRestart(t *testing.T) {
	f := newFakeSystemd(t)
	u, err := f.host.unit(t.Context())
	must(t, err)
	must(t, write(f.dropIn, u.dropIn(f.program, f.backup)))
	synctest.Test(t, func(t *testing.T) { must(t, f.install(t.Context(), false)) })
	f.expect("keelson", 2)
}
