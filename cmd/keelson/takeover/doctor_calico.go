package takeover

import (
	"cmp"
	"context"
	"encoding/json"
	"os"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"keelson/internal/nfnl"
)

// calico holds the settings that decide how Calico's agent, Felix, reacts to a change of proxy. With nftablesMode Auto,
// Felix uses nftables while a table named kube-proxy has chains, and iptables otherwise. It also turns its IPVS support
// on while the link kube-ipvs0 exists, and has no setting for that.
type calico struct {
	// nftablesMode is empty if it is not set, or could not be read.
	nftablesMode string
	// usesNFTables is true if the nftables table "calico" has chains.
	usesNFTables bool
}

// checkCalico stops a switch that would make Calico rebuild the node's rules in another way.
// to is the mode that the proxy half would run in.
func (s *survey) checkCalico(ctx context.Context, to string) {
	agent, c := calicoContainer(s.pods), calico{usesNFTables: hasTable(ctx, "calico")}
	if agent == nil && !c.usesNFTables && !slices.ContainsFunc(s.cniFiles, usesCalico) {
		return
	}
	from := modeForCalico(s.servingMode, to, exists(s.proxyFile), hasTable(ctx, "kube-proxy"))
	if from == "nftables" {
		c.nftablesMode = s.nftablesMode(ctx, agent)
	}
	s.reportCalico(c, from, to)
}

// modeForCalico returns the proxy mode that Calico detects now, or "" if that cannot matter. If the proxy half is
// installed already, serving is Keelson's mode, and Calico does not take Keelson's nftables table for kube-proxy's.
func modeForCalico(serving, to string, installed, kubeProxyHasTable bool) string {
	switch {
	case kubeProxyHasTable && serving != "ipvs":
		return "nftables"
	case installed && serving == "nftables" && to != "ipvs":
		return ""
	}
	return serving
}

func (r *report) reportCalico(c calico, from, to string) {
	pinned := strings.EqualFold(c.nftablesMode, "Enabled") || strings.EqualFold(c.nftablesMode, "Disabled")
	switch {
	case from != "" && (from == "ipvs") != (to == "ipvs"):
		r.add(fail, "cni", "Calico adapts its rules to IPVS by the link kube-ipvs0, so going from mode "+from+" to "+to+" would change them",
			"keep mode "+from+", or change kube-proxy's mode first")
	case from == "nftables" && !pinned:
		now := "Disabled"
		if c.usesNFTables {
			now = "Enabled"
		}
		r.add(fail, "cni", "Calico picks its dataplane by kube-proxy's nftables tables, which the switch removes, and its nftablesMode is not known to be pinned",
			`pin what it uses now, and give --admin-kubeconfig so that this can be read: kubectl patch felixconfiguration default --type=merge -p '{"spec":{"nftablesMode":"`+now+`"}}'`)
	default:
		r.pass("cni", "Calico keeps its dataplane")
	}
}

func calicoContainer(pods []v1.Pod) *v1.Container {
	for _, pod := range pods {
		if i := slices.IndexFunc(pod.Spec.Containers, func(c v1.Container) bool { return c.Name == "calico-node" }); i >= 0 && pod.Spec.HostNetwork {
			return &pod.Spec.Containers[i]
		}
	}
	return nil
}

func usesCalico(cniFile string) bool {
	text, _ := os.ReadFile(cniFile) // a file that cannot be read is a finding of its own
	return regexp.MustCompile(`"type"\s*:\s*"calico"`).Match(text)
}

func hasTable(ctx context.Context, name string) bool {
	return slices.ContainsFunc([]nfnl.Table{{Family: unix.NFPROTO_IPV4, Name: name}, {Family: unix.NFPROTO_IPV6, Name: name}}, func(t nfnl.Table) bool {
		chains, _ := t.Chains(ctx) // a kernel without nftables has none
		return len(chains) > 0
	})
}

// nftablesMode follows Felix's precedence: its environment, the node's FelixConfiguration, the cluster's.
func (s *survey) nftablesMode(ctx context.Context, agent *v1.Container) string {
	if agent != nil {
		if i := slices.IndexFunc(agent.Env, func(e v1.EnvVar) bool { return strings.EqualFold(e.Name, "FELIX_NFTABLESMODE") }); i >= 0 {
			return agent.Env[i].Value
		}
	}
	reader := cmp.Or(s.asAdmin, s.asNode)
	if reader == nil {
		return ""
	}
	for _, name := range []string{"node." + s.cfg.NodeName, "default"} {
		for _, group := range []string{"crd.projectcalico.org/v1", "projectcalico.org/v3"} {
			var object struct{ Spec struct{ NFTablesMode string } }
			body, err := reader.raw().Get().AbsPath("/apis", group, "felixconfigurations", name).DoRaw(ctx)
			if err == nil && json.Unmarshal(body, &object) == nil && object.Spec.NFTablesMode != "" {
				return object.Spec.NFTablesMode
			}
		}
	}
	return ""
}
