package podspec

import (
	"path"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/internal/shell"
)

// IsKubeProxy reports whether a container's command runs kube-proxy.
func IsKubeProxy(c v1.Container) bool {
	_, found := KubeProxyArgs(slices.Concat(c.Command, c.Args), nil)
	return found
}

// KubeProxyArgs returns the arguments that a command line gives kube-proxy: directly, through go-runner or env, or in
// a shell's script, whose variables are vars. If a script runs it more than once, the last time counts.
func KubeProxyArgs(line []string, vars map[string]string) (args []string, found bool) {
	for len(line) > 0 {
		switch program := path.Base(line[0]); {
		case line[0] == "-log-file" || line[0] == "--log-file": // go-runner's one flag with a value
			line = line[min(2, len(line)):]
		case program == "go-runner" || program == "env" || program == "exec" || strings.HasPrefix(line[0], "-") || strings.Contains(line[0], "="):
			line = line[1:]
		case program == "sh" || program == "bash" || program == "dash" || program == "ash":
			for _, command := range slices.Backward(shell.Commands(scriptOf(line[1:]), vars)) {
				if args, found = KubeProxyArgs(command, vars); found {
					break
				}
			}
			return args, found
		case program == "kube-proxy":
			if slices.ContainsFunc(line[1:], exitsAtOnce) {
				return nil, false
			}
			return line[1:], true
		default:
			return nil, false
		}
	}
	return nil, false
}

// exitsAtOnce reports whether an argument has kube-proxy do one job, and serve nothing.
func exitsAtOnce(arg string) bool {
	return slices.Contains([]string{"--cleanup", "--init-only", "--version"}, strings.TrimSuffix(arg, "=true"))
}

// scriptOf returns the script that follows -c in a shell's arguments, or "".
func scriptOf(args []string) string {
	for i := 1; i < len(args); i++ {
		if flags := args[i-1]; strings.HasPrefix(flags, "-") && !strings.HasPrefix(flags, "--") && strings.Contains(flags, "c") {
			return args[i]
		}
	}
	return ""
}

// RunsKubeProxy reports whether a pod's status shows kube-proxy running on the node's network. Only kube-system
// counts, so that an ordinary user cannot turn the proxy half off.
func RunsKubeProxy(pod *v1.Pod) bool {
	return pod.Namespace == metav1.NamespaceSystem && pod.Spec.HostNetwork && slices.ContainsFunc(pod.Spec.Containers, func(c v1.Container) bool {
		return IsKubeProxy(c) && slices.ContainsFunc(pod.Status.ContainerStatuses, func(s v1.ContainerStatus) bool {
			return s.Name == c.Name && s.State.Running != nil
		})
	})
}
