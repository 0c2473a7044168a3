package takeover

import (
	"errors"
	"slices"
	"strings"
)

const wrapperRemedy = `let ExecStart name the kubelet, as in "ExecStart=/path/to/wrapper /usr/bin/kubelet FLAGS", and end the wrapper with: exec "$@"`

// manualSwitch says how to switch a node whose kubelet has these flags, given why its unit cannot be used.
func manualSwitch(program string, args []string, unitErr error) string {
	has := func(part string) bool {
		return slices.ContainsFunc(args, func(arg string) bool { return strings.Contains(arg, part) })
	}
	switch {
	case has("/rke2/agent/"):
		return `RKE2 starts the kubelet itself: add "kubelet-path: ` + program + `" to /etc/rancher/rke2/config.yaml, ` +
			`and restart rke2-agent or rke2-server; remove the line to go back`
	case has("/etc/kubernetes/kubeconfig-kubelet"):
		return "Talos runs the kubelet from an image: build one on its own, with the same tag and keelson as /usr/local/bin/kubelet, " +
			"and name it in machine.kubelet.image; name the old image to go back"
	case errors.Is(unitErr, errNoKubeletInUnit):
		return wrapperRemedy
	}
	return `"keelson install" needs that unit; without it, start keelson in place of the kubelet, with the same flags`
}
