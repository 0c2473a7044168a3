package ebpf

import (
	"context"
	"errors"
	"fmt"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/features"
	"golang.org/x/sys/unix"

	"keelson/network/proxy/nftables"
)

// A requirement is a kernel feature, with the first Linux that has it.
type requirement struct {
	feature, since string
	probe          func() error
}

func requirements() []requirement {
	return []requirement{
		{"cgroup socket address programs (CONFIG_CGROUP_BPF)", "4.17", func() error { return features.HaveProgramType(ebpf.CGroupSockAddr) }},
		{"socket storage maps", "5.2", func() error { return features.HaveMapType(ebpf.SkStorage) }},
		{"bpf_get_netns_cookie", "5.7", func() error { return features.HaveProgramHelper(ebpf.CGroupSockAddr, asm.FnGetNetnsCookie) }},
		{"getpeername hooks", "5.8", func() error {
			program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
				Type: ebpf.CGroupSockAddr, AttachType: ebpf.AttachCgroupInet4GetPeername,
				Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, 1), asm.Return()},
			})
			if err != nil {
				return err
			}
			return program.Close()
		}},
		{"SO_NETNS_COOKIE", "5.14", func() error { _, err := namespaceCookie(); return err }},
	}
}

// Supported returns what the node lacks for this back end, and changes nothing.
func Supported(ctx context.Context, options Options) error {
	if err := firstUnmet(requirements()); err != nil {
		return err
	}
	if _, err := options.cgroup(); err != nil {
		return err
	}
	return nftables.Supported(ctx)
}

func firstUnmet(all []requirement) error {
	for _, r := range all {
		if err := r.probe(); errors.Is(err, unix.EPERM) {
			return fmt.Errorf("not permitted to use %s; it takes CAP_BPF and CAP_NET_ADMIN outside any user namespace: %w", r.feature, err)
		} else if err != nil {
			return fmt.Errorf("the kernel lacks %s, first in Linux %s: %w", r.feature, r.since, err)
		}
	}
	return nil
}
