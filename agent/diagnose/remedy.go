package diagnose

import (
	"fmt"
	"regexp"
	"strings"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/plan"
)

// A hint is the likely remedy for the errors that match a pattern. Errors come from
// runtimes, registries and drivers as text, so there is nothing firmer to go by.
type hint struct{ pattern, remedy string }

func firstHint(text string, hints ...hint) string {
	for _, h := range hints {
		if regexp.MustCompile("(?is)" + h.pattern).MatchString(text) {
			return h.remedy
		}
	}
	return ""
}

func failureRemedy(kind plan.Kind, cause string) string {
	hints := []hint{
		{`runtimeclass.*not found`, "create the RuntimeClass, or correct runtimeClassName"},
		{`no runtime for|unknown runtime handler|failed to find runtime handler`, "add that handler to the runtime's configuration on this node, or correct the RuntimeClass"},
		{`no space left on device`, "free space on the node; `keelson why node` shows which file system is full"},
		{`has no key|couldn't find key|non-existent (config|secret) key`, "add the key, or correct the reference, or mark it optional; the pod goes on at once"},
		{`(secret|configmap)s? "[^"]+" not found`, "create it in the pod's namespace, or mark the reference optional; the pod goes on at once"},
	}
	switch kind {
	case plan.Pull:
		hints = append(hints,
			hint{`InvalidImageName|invalid reference`, "correct the image's name"},
			hint{`short.name|unqualified-search`, "put the registry in the image's name, as in docker.io/library/nginx, or give the name an alias in this node's registries.conf"},
			hint{`SignatureValidationFailed|rejected by policy`, "sign the image, or change the runtime's signature policy for the pod's namespace"},
			hint{`pull_progress_timeout`, "the registry or the route to it has stalled, or is very slow"},
			hint{`pull policy of Never`, "load the image on this node, or change imagePullPolicy"},
			hint{`unauthorized|authentication required|denied|forbidden|authoriz|credentials`, "the registry refused the credentials, or got none: check imagePullSecrets and the repository's name"},
			hint{`no match for platform`, "build the image for this node's architecture"},
			hint{`not found|manifest unknown`, "check the image's name and tag"},
			hint{`too many requests|toomanyrequests`, "the registry limits pulls: log in, or use a mirror"},
			hint{`x509|certificate`, "give the runtime the registry's certificate authority"},
			hint{`no such host|timeout|connection refused|unreachable`, "check this node's DNS and its route to the registry"})
	case plan.Mount, plan.Release:
		hints = append(hints,
			hint{`serves no version of`, "turn that API on in the API server's --feature-gates and --runtime-config, or upgrade the control plane"},
			hint{`feature gate \w+ is off`, "turn that gate on in this node's featureGates, or remove the source"},
			hint{`PodCertificateRequest \S+ was denied`, "correct the source or the signer's policy, and create the pod again"},
			hint{`PodCertificateRequest \S+ failed`, "look at the log of that signer's controller; the request is made again"},
			hint{`not answered PodCertificateRequest|before the signer answered`, "start the controller of that signer, or correct signerName; the pod goes on at once"},
			hint{`no ClusterTrustBundle|ClusterTrustBundle "[^"]+" not found`, "create the bundle, or correct the source, or mark it optional; the pod goes on at once"},
			hint{`driver.*regist`, "start that CSI driver's node plugin on this node"},
			hint{`attach`, "look at the VolumeAttachment, and at the driver's controller"},
			hint{`persistentvolumeclaim|not bound`, "look at the claim with `kubectl describe pvc`"},
			hint{`hostPath`, "create the path on this node, or correct the volume's path or type"})
	case plan.AllocateDevices:
		hints = append(hints, hint{`regist`, "start the device plugin or DRA driver on this node"})
	case plan.RunSandbox, plan.StopSandbox:
		hints = append(hints,
			hint{`failed to find plugin`, "install that CNI plugin's binary in the runtime's CNI folder, usually /opt/cni/bin"},
			hint{`no IP addresses available`, "the node's pod range is used up: remove pods, or release the addresses that host-local still holds for sandboxes that are gone"},
			hint{`network is not ready|plugin not initialized`, "install a network add-on, or mend its file in /etc/cni/net.d; `keelson why node` may say more"},
			hint{`network`, "look at the log of the network add-on on this node"})
	case plan.Start:
		hints = append(hints,
			hint{`from env file.*not an emptyDir`, "name an emptyDir in the fileKeyRef, and mount it in the container that writes the file"},
			hint{`from env file.*no such file`, "have an init container write that file to the volume, or correct the path, or mark the reference optional"},
			hint{`key ".*" not found in file`, "write a line KEY='value' to that file, or correct the key, or mark the reference optional"},
			hint{`(from|in) env file`, "correct what writes that file: it must be a regular file in the emptyDir, of at most 1 MiB, with lines of KEY='value'"},
			hint{`executable file not found|no such file or directory|permission denied`, commandRemedy},
			hint{`runAsNonRoot`, "give the container a numeric runAsUser other than 0"})
	}
	return firstHint(cause, hints...)
}

const sandboxRemedy = "look in the runtime's log and the kernel's for what ended the pause process"

const commandRemedy = "correct the container's command: the image must have that program, and let this user run it"

func slownessRemedy(kind plan.Kind) string {
	switch kind {
	case plan.Pull:
		return "if the figures do not move, the registry or the route to it has stalled"
	case plan.Mount, plan.Release:
		return "the volume's server or driver does not answer: look at it, and at this node's kernel log"
	case plan.RunSandbox, plan.StopSandbox:
		return "a CNI plugin is the usual cause: look at the logs of the runtime and of the network add-on"
	case plan.Start:
		return "look at its postStart hook if it has one, and else at the runtime's log"
	case plan.PreStop:
		return "the hook may use the whole grace period: make it return, or delete the pod again with a shorter --grace-period"
	case plan.LeaveEndpoints:
		return "the wait ends by itself; --endpoint-removal-timeout bounds it"
	case plan.Stop:
		return "have the program exit on SIGTERM; one that outlasts the kill is stuck in the kernel, often on a dead mount"
	default:
		return "look at the log of the runtime or plugin"
	}
}

func podFailureRemedy(reason, message string) string {
	return firstHint(reason+": "+message,
		hint{`^NodePorts`, "another pod on this node has that host port: choose another, or let the scheduler place the pod"},
		hint{`^OutOf`, "ask for less, free room on the node, or let the scheduler place the pod"},
		hint{`^NodeAffinity|^TaintToleration`, "let the scheduler place the pod, or correct its selector and tolerations"},
		hint{`^Evicted.*(exceed.*limit|limit.*exceed)`, "raise that limit, or have the pod write less"},
		hint{`^Evicted`, "`keelson why node` shows what the node is short of; requests that match a pod's use make it the last to go"},
		hint{`^DeadlineExceeded`, "raise activeDeadlineSeconds"},
		hint{`^SysctlForbidden`, "add the sysctl to this node's allowedUnsafeSysctls"},
		hint{`^PodFeatureUnsupported`, "remove that field, or run the pod on another kind of node"})
}

func exitRemedy(c *v1.Container, instance *v1.ContainerStateTerminated) string {
	switch limit := c.Resources.Limits.Memory(); {
	case instance.Reason == "OOMKilled" && !limit.IsZero():
		return fmt.Sprintf("raise its memory limit of %s, or have it use less", limit)
	case instance.Reason == "OOMKilled":
		return "it has no limit of its own, so the pod or the node ran out: give it a memory request that matches its use"
	case instance.Reason == "StartError":
		return failureRemedy(plan.Start, instance.Message)
	case instance.ExitCode == 126 || instance.ExitCode == 127:
		return commandRemedy
	case instance.ExitCode == 0:
		return "keep its main process in the foreground, or run it as a Job"
	default:
		return fmt.Sprintf("read its whole log, with `kubectl logs -c %s` and --previous", c.Name)
	}
}

func probeRemedy(c *v1.Container, message string) string {
	refused := "nothing listens on the probe's port at the pod's address: correct the port, or listen on all addresses"
	var ports []string
	for _, port := range c.Ports {
		ports = append(ports, fmt.Sprint(port.ContainerPort))
	}
	if len(ports) > 0 {
		refused += " (the container declares " + strings.Join(ports, ", ") + ")"
	}
	return firstHint(message,
		hint{`connection refused`, refused},
		hint{`timeout|timed out|deadline`, "raise the probe's timeoutSeconds, or find what slows the program"},
		hint{`statuscode: 40[134]`, "correct the probe's path, or let it through without a login"},
		hint{``, "the program says that it is not well: read its log"})
}
