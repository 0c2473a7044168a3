package node

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
)

// TuneKernel gives some node-wide sysctls under dir, which is normally /proc/sys, the values that stock does. A failure
// is only logged, because a node that runs in a container may not change them. With protect (protectKernelDefaults),
// it changes nothing and fails unless they all have the right values already.
func TuneKernel(dir string, protect bool) error {
	var errs []error
	for _, t := range []struct{ name, want string }{
		// cgroups limit memory, and running out of it should kill a process, not panic the kernel.
		{"vm.overcommit_memory", "1"},
		{"vm.panic_on_oom", "0"},
		// Reboot after a kernel oops or panic.
		{"kernel.panic", "10"},
		{"kernel.panic_on_oops", "1"},
		// The runtime creates a session key, owned by root, for each container.
		{"kernel.keys.root_maxkeys", "1000000"},
		{"kernel.keys.root_maxbytes", "25000000"},
	} {
		switch err := ensureSysctl(dir, t.name, t.want, protect); {
		case err == nil:
		case protect:
			errs = append(errs, fmt.Errorf("protectKernelDefaults: %w", err))
		default:
			slog.Warn("Cannot set a kernel tunable", "name", t.name, "value", t.want, "err", err)
		}
	}
	return errors.Join(errs...)
}

func ensureSysctl(dir, name, want string, protect bool) error {
	file := filepath.Join(dir, strings.ReplaceAll(name, ".", "/"))
	text, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	have := strings.TrimSpace(string(text))
	if have == want {
		return nil
	}
	if protect {
		return fmt.Errorf("%s is %s, want %s; set it with sysctl", name, have, want)
	}
	if err := os.WriteFile(file, []byte(want+"\n"), 0o644); err != nil {
		return err
	}
	slog.Info("Set a kernel tunable", "name", name, "from", have, "to", want)
	return nil
}
