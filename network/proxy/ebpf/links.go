package ebpf

import (
	"errors"
	"fmt"
	"os"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

const linksFolder = "links"

// programIDs has, by the name of a link, the program that it should run.
type programIDs map[string]ebpf.ProgramID

// cgroup returns the folder to attach to.
func (o Options) cgroup() (string, error) {
	candidates := []string{"/sys/fs/cgroup", "/sys/fs/cgroup/unified"}
	if o.Cgroup != "" {
		candidates = []string{o.Cgroup}
	}
	for _, path := range candidates {
		if hasFilesystem(path, unix.CGROUP2_SUPER_MAGIC) {
			return path, nil
		}
	}
	return "", fmt.Errorf("socket hooks need cgroup v2 (Linux 4.5), alone or beside v1, and it is not mounted at %s", candidates)
}

// attach makes the pinned links run these programs.
func (p pins) attach(options Options, programs *hooksPrograms) (programIDs, error) {
	cgroup, err := options.cgroup()
	if err != nil {
		return nil, err
	}
	ids := programIDs{}
	// Attach getpeername first: a socket that connect translates must already show the Service as its peer.
	for _, hook := range []struct {
		name    string
		point   ebpf.AttachType
		program *ebpf.Program
	}{
		{"getpeername4", ebpf.AttachCgroupInet4GetPeername, programs.KeelsonPeer4},
		{"getpeername6", ebpf.AttachCgroupInet6GetPeername, programs.KeelsonPeer6},
		{"connect4", ebpf.AttachCGroupInet4Connect, programs.KeelsonConnect4},
		{"connect6", ebpf.AttachCGroupInet6Connect, programs.KeelsonConnect6},
	} {
		path := p.path(linksFolder, hook.name)
		if err = ensureLink(path, link.CgroupOptions{Path: cgroup, Attach: hook.point, Program: hook.program}); err == nil {
			ids[hook.name], _, err = inspectLink(path)
		}
		if err != nil {
			return nil, fmt.Errorf("attach the %s hook to cgroup %s: %w", hook.name, cgroup, err)
		}
	}
	return ids, nil
}

// ensureLink atomically swaps the program of a link that is attached to the right cgroup,
// and otherwise makes a new link.
func ensureLink(path string, want link.CgroupOptions) error {
	var stat unix.Stat_t
	if err := unix.Stat(want.Path, &stat); err != nil {
		return err
	}
	if _, cgroup, err := inspectLink(path); err == nil && cgroup == stat.Ino {
		return withLink(path, func(l link.Link) error { return l.Update(want.Program) })
	} else if err == nil {
		if err := errors.Join(withLink(path, link.Link.Detach), os.Remove(path)); err != nil {
			return err
		}
	}
	l, err := link.AttachCgroup(want)
	if err != nil {
		return err
	}
	return errors.Join(l.Pin(path), l.Close())
}

func withLink(path string, use func(link.Link) error) error {
	l, err := link.LoadPinnedLink(path, nil)
	if err != nil {
		return err
	}
	return errors.Join(use(l), l.Close())
}

// inspectLink returns a link's program and the ID of its cgroup, which is zero once it is detached.
func inspectLink(path string) (program ebpf.ProgramID, cgroup uint64, err error) {
	err = withLink(path, func(l link.Link) error {
		info, err := l.Info()
		if err == nil && info.Cgroup() != nil {
			program, cgroup = info.Program, info.Cgroup().CgroupId
		}
		return err
	})
	return program, cgroup, err
}

// verify returns an error if a hook or the maps are no longer in place.
func (p pins) verify(programs programIDs) error {
	for name, want := range programs {
		if program, cgroup, err := inspectLink(p.path(linksFolder, name)); err != nil {
			return fmt.Errorf("the %s hook is gone: %w", name, err)
		} else if cgroup == 0 || program != want {
			return fmt.Errorf("the %s hook was detached or replaced", name)
		}
	}
	if _, err := os.Stat(p.path(mapsFolder, "frontends")); err != nil {
		return fmt.Errorf("the socket hooks' maps are no longer pinned: %w", err)
	}
	return nil
}
