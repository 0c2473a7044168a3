package takeover

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"keelson/agent/config"
	"keelson/agent/offline"
	"keelson/cmd/keelson/internal/poll"
	"keelson/internal/safepath"
)

// uninstall gives the node back to stock. It is the recovery path, so it restores the unit even if the configuration
// does not load or the API server is unreachable.
func uninstall(ctx context.Context, h host, o options, out io.Writer) error {
	if !exists(h.dropIn) && !exists(h.proxyFile) && !exists(h.backup) {
		return runSteps(ctx, out, o.dryRun, []step{{message: "Keelson is not installed."}})
	}
	s := &survey{host: h, options: o}
	if s.findKubelet(ctx) && s.checkConfig() {
		s.checkCredentials(ctx)
	}
	next := s.args
	if s.unit != nil {
		if _, err := exec.LookPath(s.unit.program); err != nil {
			return fmt.Errorf("nothing was changed: install the stock kubelet first: %w", err)
		}
		next, _ = s.unit.args() // findKubelet has read them once
	}
	for _, arg := range s.withoutProxyFlag(next) {
		if flag, _, _ := strings.Cut(arg, "="); config.IsOwnFlag(flag) {
			return fmt.Errorf("nothing was changed: stock would not start with %s; remove that from the unit's flags", flag)
		}
	}
	if err := runSteps(ctx, out, o.dryRun, s.rollbackSteps()); err != nil {
		return fmt.Errorf("%w\nrun \"keelson uninstall\" again to finish", err)
	}
	return nil
}

// rollbackSteps returns the steps that undo whatever part of an installation exists.
func (s *survey) rollbackSteps() (steps []step) {
	restoring, hasProxy := exists(s.dropIn), exists(s.proxyFile)
	if restoring {
		steps = append(steps, step{"Restart " + unitName + " as stock, and remove " + s.dropIn + "; pods keep running", func(ctx context.Context) error {
			ctx = context.WithoutCancel(ctx)
			if err := write(s.dropIn, uninstallDropIn); err != nil {
				return err
			}
			if err := s.restart(ctx); err != nil {
				return err
			}
			if err := s.removePolicies(ctx); err != nil {
				return err
			}
			return errors.Join(remove(s.dropIn), s.reload(ctx))
		}})
	}
	if s.cfg != nil {
		if offlineDir := filepath.Join(s.cfg.RootDir, offline.Folder); exists(offlineDir) {
			steps = append(steps, step{"Remove " + offlineDir + ", which may hold Secrets", func(ctx context.Context) error { return safepath.RemoveAll(ctx, offlineDir) }})
		}
	}
	folder, _ := os.Readlink(s.manifestsLink()) // there is none if kube-proxy is a DaemonSet
	manifest, _ := findProxyManifest(folder)    // with two of them, kube-proxy is back already
	if manifest == nil && s.cfg != nil {
		manifest, _ = findProxyManifest(s.cfg.StaticPodPath)
	}
	if hasProxy {
		// This must not wait: until kube-proxy is back, nothing updates the Service rules.
		if manifest != nil {
			steps = append(steps, manifest.restoreSteps()...)
		} else {
			steps = append(steps, s.unlabelStep())
		}
		steps = append(steps, step{"Wait until kube-proxy's rules are in place", s.waitForKubeProxy},
			step{"Remove Keelson's hooks and tables, and " + s.proxyFile, func(ctx context.Context) error {
				if err := s.removeRules(context.WithoutCancel(ctx)); err != nil {
					return err
				}
				return errors.Join(remove(s.proxyFile), remove(s.manifestsLink()))
			}})
	}
	if exists(s.backup) {
		steps = append(steps, step{"Remove " + s.backup, func(context.Context) error { return remove(s.backup) }})
	}
	if restoring {
		steps = append(steps, step{"Wait for the kubelet to be healthy", func(ctx context.Context) error { return s.waitForHealthy(ctx, "kubelet") }})
	}
	if hasProxy {
		kept := "kube-proxy's affinity and the"
		if manifest != nil {
			kept = "The"
		}
		steps = append(steps, step{message: kept + " ClusterRole and binding " + roleName + " stay, since other nodes may need them."})
	}
	return steps
}

func (s *survey) unlabelStep() step {
	return step{"Let kube-proxy return, by removing the node's label " + proxyLabel, func(ctx context.Context) error {
		if s.asNode == nil {
			return errors.New("the node's configuration or credentials do not load; see \"keelson doctor\"")
		}
		return poll.Until(ctx, s.timeout, func(ctx context.Context) error { return s.asNode.label(ctx, s.cfg.NodeName, "null") })
	}}
}
