package node

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
)

// A tunable is a machine-wide kernel setting and the value that pods rely on.
type tunable struct{ name, want string }

func tunables() []tunable {
	return []tunable{
		// Memory is bounded by cgroups, and running out of it costs a process, not the machine.
		{"vm.overcommit_memory", "1"},
		{"vm.panic_on_oom", "0"},
		// A damaged kernel reboots instead of limping on.
		{"kernel.panic", "10"},
		{"kernel.panic_on_oops", "1"},
		// The runtime makes a session key, owned by root, for each container.
		{"kernel.keys.root_maxkeys", "1000000"},
		{"kernel.keys.root_maxbytes", "25000000"},
	}
}

// TuneKernel gives the kernel's settings in dir, which is laid out as /proc/sys,
// the values that stock gives them. One that cannot be set only draws a warning,
// as a node in a container may not change them. With protect it changes nothing,
// and fails unless they all have those values already.
func TuneKernel(dir string, protect bool) error {
	var faults []error
	for _, t := range tunables() {
		switch err := t.ensure(dir, protect); {
		case err == nil:
		case protect:
			faults = append(faults, fmt.Errorf("protectKernelDefaults: %w", err))
		default:
			slog.Warn("Cannot set a kernel tunable", "name", t.name, "value", t.want, "err", err)
		}
	}
	return errors.Join(faults...)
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
