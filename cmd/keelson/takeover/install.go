package takeover

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/cmd/keelson/internal/poll"
	"keelson/internal/podspec"
	proxyconfig "keelson/network/proxy/config"
)

const rollingNote = "Changing its template restarts kube-proxy on every node, one by one; their rules stay in place meanwhile"

// A plan lists the steps of an installation. If there are switching steps, a failure in them or after them rolls the
// node back.
type plan struct{ before, switching, after []step }

// makePlan returns the steps of install. doctor runs it too, so that it finds whatever would stop an installation.
func (s *survey) makePlan(ctx context.Context) (p plan, err error) {
	if s.unit == nil || s.cfg == nil {
		return p, errors.New(unitName + " and its configuration must be known")
	}
	if p.before, err = s.rbacSteps(ctx); err != nil {
		return p, err
	}
	if p.switching, err = s.unitSteps(ctx); err != nil {
		return p, err
	}
	p.after, err = s.kubeProxySteps(ctx, len(p.switching) > 0)
	return p, err
}

// install switches the node to Keelson, and back again if that does not work.
func (s *survey) install(ctx context.Context, out io.Writer) error {
	p, err := s.makePlan(ctx)
	if err != nil {
		return fmt.Errorf("nothing was changed: %w", err)
	}
	if len(p.before)+len(p.switching)+len(p.after) == 0 {
		return runSteps(ctx, out, s.dryRun, []step{{message: "Keelson is installed and running already."}})
	}
	if err := runSteps(ctx, out, s.dryRun, p.before); err != nil {
		return err
	}
	err = runSteps(ctx, out, s.dryRun, slices.Concat(p.switching, p.after))
	if err == nil || len(p.switching) == 0 {
		return err
	}
	rollback := append([]step{{message: "Going back to stock, since this failed: " + printable(err.Error())}}, s.rollbackSteps()...)
	if failure := runSteps(context.WithoutCancel(ctx), out, false, rollback); failure != nil {
		return fmt.Errorf("%w\ngoing back is unfinished, so run \"keelson uninstall\": %w", err, failure)
	}
	return fmt.Errorf("%w\nthe node is back on stock; Keelson's log is in: journalctl -u kubelet", err)
}

// rbacSteps returns the step that lets the node list and watch EndpointSlices, if it may not yet.
func (s *survey) rbacSteps(ctx context.Context) ([]step, error) {
	switch {
	case s.proxyConfig == nil:
		return nil, nil
	case s.node == nil:
		return nil, errors.New("taking over Services needs the API server")
	case !s.needsGrant:
		return nil, nil
	case s.asAdmin == nil:
		return nil, errors.New("give --admin-kubeconfig, or first run: " + grantCommand)
	}
	const rbac = "rbac.authorization.k8s.io"
	err := s.asAdmin.canAdminister(ctx,
		access{Verb: "create", Group: rbac, Resource: "clusterroles"},
		access{Verb: "create", Group: rbac, Resource: "clusterrolebindings"})
	if err != nil {
		return nil, err
	}
	return []step{{"Let all nodes list and watch EndpointSlices, by the ClusterRole and binding " + roleName, func(ctx context.Context) error {
		if err := s.asAdmin.grant(ctx); err != nil {
			return err
		}
		return poll.Until(ctx, s.timeout, s.asNode.canWatchServices)
	}}}, nil
}

// unitSteps returns the steps that restart the unit as Keelson, or none if it already runs with the right program and
// flags.
func (s *survey) unitSteps(ctx context.Context) (steps []step, _ error) {
	var more []string
	if s.proxyConfig != nil {
		more = []string{s.proxyFlag()}
		text, err := proxyText(s.proxyConfig, s.origin)
		if err != nil {
			return nil, err
		}
		// An existing copy may hold the operator's edits, so it is replaced only if it must be.
		if have, err := proxyconfig.Load(s.proxyFile); err != nil || have.Mode != s.proxyConfig.Mode || s.copyIsStale {
			steps = append(steps, step{"Write kube-proxy's configuration to " + s.proxyFile, func(context.Context) error { return write(s.proxyFile, text) }})
		}
	}
	text := s.unit.dropIn(s.program, s.backup, more...)
	if have, err := os.ReadFile(s.dropIn); err != nil || string(have) != text || !exists(s.backup) {
		steps = append(steps, step{"Copy this program to " + s.backup + ", which gives the node back to stock if " + s.program + " is removed", s.writeBackup})
		steps = append(steps, step{"Write " + s.dropIn + ":\n" + text, func(context.Context) error { return write(s.dropIn, text) }})
	}
	running := s.mainProcess(ctx)
	hasFlags := slices.Equal(s.withoutProxyFlag(running.args), s.withoutProxyFlag(s.args)) && (more == nil || slices.Contains(running.args, s.proxyFlag()))
	if len(steps) == 0 && running.program == s.program && hasFlags {
		return nil, nil
	}
	return append(steps,
		step{"Restart " + unitName + " as Keelson; pods keep running", s.restart},
		step{"Wait for Keelson to be healthy", func(ctx context.Context) error { return s.waitForHealthy(ctx, s.program) }},
	), nil
}

// kubeProxySteps returns the steps that move kube-proxy off the node. They come last: the proxy half waits for
// kube-proxy's health port, and takes over as soon as that is free.
func (s *survey) kubeProxySteps(ctx context.Context, restarts bool) (steps []step, _ error) {
	if s.proxyConfig == nil {
		return nil, nil
	}
	if s.manifest != nil {
		if !s.manifest.hidden {
			steps = append(steps, s.manifest.hideStep(s.manifestsLink()))
		}
		if len(steps) == 0 && !restarts {
			return nil, nil
		}
		return append(steps, s.handoverStep()), nil
	}
	if _, labelled := s.node.Labels[proxyLabel]; !labelled {
		steps = append(steps, step{fmt.Sprintf("Label the node: kubectl label node %s %s=agent", s.node.Name, proxyLabel), func(ctx context.Context) error {
			return s.asNode.label(ctx, s.node.Name, `"agent"`)
		}})
	}
	if s.kubeProxy == nil && len(steps) == 0 && !restarts {
		return nil, nil
	}
	if s.kubeProxy != nil {
		var template v1.PodSpec
		if s.asAdmin != nil {
			var err error
			if template, err = s.asAdmin.template(ctx, s.daemonSet); err != nil {
				return nil, err
			}
		}
		patch := avoidancePatch(template.Affinity)
		line := fmt.Sprintf("kubectl -n kube-system patch daemonset %s --type=merge -p '%s'", s.daemonSet, patch)
		if s.asAdmin == nil {
			return append(steps, step{message: "kube-proxy serves this node until its DaemonSet avoids that label, and then Keelson takes over by itself. " +
				"Unless it has been done for another node, run this, keeping any node affinity that it has:\n" + line + "\n" + rollingNote}), nil
		}
		if patch != "" {
			change := access{Verb: "patch", Group: "apps", Resource: "daemonsets", Namespace: metav1.NamespaceSystem, Name: s.daemonSet}
			if err := s.asAdmin.canAdminister(ctx, change); err != nil {
				return nil, err
			}
			steps = append(steps, step{"Keep kube-proxy off nodes with that label:\n" + line + "\n" + rollingNote, func(ctx context.Context) error {
				return s.asAdmin.patchDaemonSet(ctx, s.daemonSet, patch)
			}})
		}
	}
	return append(steps, s.handoverStep()), nil
}

func (s *survey) handoverStep() step {
	return step{"Wait until kube-proxy has left, and Keelson serves Services", func(ctx context.Context) error {
		return poll.Until(ctx, s.timeout, func(ctx context.Context) error {
			pods, err := s.asNode.podsOn(ctx, s.node.Name)
			if err != nil {
				return err
			}
			ofDaemonSet := kubeProxyPod(pods, s.daemonSet)
			for i := range pods {
				if pod := &pods[i]; pod == ofDaemonSet || podspec.RunsKubeProxy(pod) {
					return fmt.Errorf("pod %s is still there", pod.Name)
				}
			}
			return keelsonServes(ctx, s.proxyConfig)
		})
	}}
}
