package node

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
)

// A tunable is a node-wide sysctl and the value that stock gives it.
type tunable struct{ name, want string }

func tunables() []tunable {
	return []tunable{
		// cgroups limit memory, and running out of it should kill a process, not panic the kernel.
		{"vm.overcommit_memory", "1"},
		{"vm.panic_on_oom", "0"},
		// Reboot after a kernel oops or panic.
		{"kernel.panic", "10"},
		{"kernel.panic_on_oops", "1"},
		// The runtime creates a session key, owned by root, for each container.
		{"kernel.keys.root_maxkeys", "1000000"},
		{"kernel.keys.root_maxbytes", "25000000"},
	}
}

// TuneKernel sets the tunables under dir, which is normally /proc/sys. A failure is only logged, because a node that
// runs in a container may not change them. With protect (protectKernelDefaults), it changes nothing and fails unless
// they all have the right values already.
func TuneKernel(dir string, protect bool) error {
	var errs []error
	for _, t := range tunables() {
		switch err := t.ensure(dir, protect); {
		case err == nil:
		case protect:
			errs = append(errs, fmt.Errorf("protectKernelDefaults: %w", err))
		default:
			slog.Warn("Cannot set a kernel tunable", "name", t.name, "value", t.want, "err", err)
		}
	}
	return errors.Join(errs...)
}

func (t tunable) ensure(dir string, protect bool) error {
	file := filepath.Join(dir, strings.ReplaceAll(t.name, ".", "/"))
	text, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	have := strings.TrimSpace(string(text))
	if have == t.want {
		return nil
	}
	if protect {
		return fmt.Errorf("%s is %s, want %s; set it with sysctl", t.name, have, t.want)
	}
	if err := os.WriteFile(file, []byte(t.want+"\n"), 0o644); err != nil {
		return err
	}
	slog.Info("Set a kernel tunable", "name", t.name, "from", have, "to", t.want)
	return nil
}
