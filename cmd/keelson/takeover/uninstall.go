package takeover

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"time"

	"keelson/agent/offline"
	"keelson/cmd/keelson/internal/poll"
	"keelson/internal/safepath"
	"keelson/network/proxy"
	proxyconfig "keelson/network/proxy/config"
)

// uninstall gives the node back to stock. It is the way out of trouble, so the
// unit is restored even if the configuration does not load or the API server is away.
func uninstall(ctx context.Context, h host, o options, out io.Writer) error {
	if !exists(h.dropIn) && !exists(h.proxyFile) && !exists(h.spare) {
		return perform(ctx, out, o.dryRun, []step{{say: "Keelson is not installed."}})
	}
	s := &survey{host: h, options: o}
	if s.findKubelet(ctx) && s.checkConfig() {
		s.checkCredentials(ctx)
	}
	if s.unit != nil {
		if _, err := exec.LookPath(s.unit.program); err != nil {
			return fmt.Errorf("nothing was changed: install the stock kubelet first: %w", err)
		}
	}
	if s.cfg != nil && (s.cfg.ProxyConfig+s.cfg.ProxyMode+s.cfg.PodNetwork != "" || s.cfg.OfflineRestart) {
		return errors.New("nothing was changed: stock would not start with --proxy-config, --proxy-mode, --pod-network or --offline-restart; remove that from the unit's flags")
	}
	if err := perform(ctx, out, o.dryRun, s.reversal()); err != nil {
		return fmt.Errorf("%w\nrun \"keelson uninstall\" again to finish", err)
	}
	return nil
}

// reversal lists the steps that undo whatever part of an installation is there.
func (s *survey) reversal() (steps []step) {
	restoring, proxy := exists(s.dropIn), exists(s.proxyFile)
	if restoring {
		steps = append(steps, step{"Restart " + unitName + " as stock, and remove " + s.dropIn + "; pods keep running", func(ctx context.Context) error {
			ctx = context.WithoutCancel(ctx)
			if err := write(s.dropIn, leavingDropIn); err != nil {
				return err
			}
			if err := s.restart(ctx); err != nil {
				return err
			}
			return errors.Join(remove(s.dropIn), s.reload(ctx))
		}})
	}
	if s.cfg != nil {
		if kept := filepath.Join(s.cfg.RootDir, offline.Folder); exists(kept) {
			steps = append(steps, step{"Remove " + kept + ", which may hold Secrets", func(ctx context.Context) error { return safepath.RemoveAll(ctx, kept) }})
		}
	}
	if proxy {
		// At once: until kube-proxy is back, the rules follow no change.
		steps = append(steps, step{"Let kube-proxy return, by removing the node's label " + proxyLabel, func(ctx context.Context) error {
			if s.asNode == nil {
				return errors.New("the node's configuration or credentials do not load; see \"keelson doctor\"")
			}
			return poll.Until(ctx, s.timeout, func(ctx context.Context) error { return s.asNode.label(ctx, s.cfg.NodeName, "null") })
		}}, step{"Wait until kube-proxy's rules are in place", s.awaitKubeProxy},
			step{"Remove Keelson's hooks and tables, and " + s.proxyFile, func(ctx context.Context) error {
				if err := s.removeRules(context.WithoutCancel(ctx)); err != nil {
					return err
				}
				return remove(s.proxyFile)
			}})
	}
	if exists(s.spare) {
		steps = append(steps, step{"Remove " + s.spare, func(context.Context) error { return remove(s.spare) }})
	}
	if restoring {
		steps = append(steps, step{"Wait for the kubelet to be healthy", func(ctx context.Context) error { return s.awaitHealthy(ctx, "kubelet") }})
	}
	if proxy {
		steps = append(steps, step{say: "kube-proxy's affinity and the ClusterRole and binding " + roleName + " stay, since other nodes may need them."})
	}
	return steps
}

func (s *survey) awaitKubeProxy(ctx context.Context) error {
	cfg, err := proxyconfig.Load(s.proxyFile)
	if err != nil {
		return err
	}
	return poll.Until(ctx, s.timeout, func(ctx context.Context) error {
		return proxy.KubeProxySynced(ctx, cfg.MetricsAddress, time.Time{})
	})
}
