package staticpod

import (
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

func (f *validator) container(at *field.Path, c *v1.Container, names, volumes sets.Set[string]) {
	f.name(at.Child("name"), c.Name, names)
	if f.present(at.Child("image"), c.Image) {
		require(f, c.Image == strings.TrimSpace(c.Image), at.Child("image"), c.Image, "must not have leading or trailing whitespace")
	}
	oneOf(f, at.Child("imagePullPolicy"), c.ImagePullPolicy, v1.PullAlways, v1.PullIfNotPresent, v1.PullNever)
	oneOf(f, at.Child("terminationMessagePolicy"), c.TerminationMessagePolicy, v1.TerminationMessageReadFile, v1.TerminationMessageFallbackToLogsOnError)
	f.restartRules(at, c)
	f.environment(at, c)
	f.mounts(at, c, volumes)
	f.resources(at.Child("resources"), &c.Resources)
	f.containerSecurity(at.Child("securityContext"), c.SecurityContext)
	f.probe(at.Child("startupProbe"), c.StartupProbe, true)
	f.probe(at.Child("livenessProbe"), c.LivenessProbe, true)
	f.probe(at.Child("readinessProbe"), c.ReadinessProbe, false)
	if c.Lifecycle != nil {
		f.hook(at.Child("lifecycle", "postStart"), c.Lifecycle.PostStart)
		f.hook(at.Child("lifecycle", "preStop"), c.Lifecycle.PreStop)
	}
}

func (f *validator) restartRules(at *field.Path, c *v1.Container) {
	policy, rules := at.Child("restartPolicy"), at.Child("restartPolicyRules")
	optionalOneOf(f, policy, c.RestartPolicy, v1.ContainerRestartPolicyAlways, v1.ContainerRestartPolicyOnFailure, v1.ContainerRestartPolicyNever)
	f.addIf(c.RestartPolicy == nil && len(c.RestartPolicyRules) > 0, field.Required(policy, "the container has restartPolicyRules"))
	f.addIf(len(c.RestartPolicyRules) > 20, field.TooMany(rules, len(c.RestartPolicyRules), 20))
	for i, rule := range c.RestartPolicyRules {
		oneOf(f, rules.Index(i).Child("action"), rule.Action, v1.ContainerRestartRuleActionRestart, v1.ContainerRestartRuleActionRestartAllContainers)
		at := rules.Index(i).Child("exitCodes")
		f.addIf(rule.ExitCodes == nil, field.Required(at, ""))
		if codes := rule.ExitCodes; codes != nil {
			oneOf(f, at.Child("operator"), codes.Operator, v1.ContainerRestartRuleOnExitCodesOpIn, v1.ContainerRestartRuleOnExitCodesOpNotIn)
			f.addIf(len(codes.Values) > 255, field.TooMany(at.Child("values"), len(codes.Values), 255))
		}
	}
}

// fileKeys checks the variables that a container takes from files.
func (f *validator) fileKeys(at *field.Path, c *v1.Container, volumes []v1.Volume) {
	for i, env := range c.Env {
		if env.ValueFrom == nil || env.ValueFrom.FileKeyRef == nil {
			continue
		}
		at, ref := at.Child("env").Index(i).Child("valueFrom", "fileKeyRef"), env.ValueFrom.FileKeyRef
		check(f, at.Child("key"), ref.Key, validation.IsRelaxedEnvVarName)
		if f.present(at.Child("path"), ref.Path) {
			f.noParent(at.Child("path"), ref.Path)
		}
		isEmptyDir := slices.ContainsFunc(volumes, func(v v1.Volume) bool { return v.Name == ref.VolumeName && v.EmptyDir != nil })
		require(f, isEmptyDir, at.Child("volumeName"), ref.VolumeName, "must name an emptyDir volume of the pod")
	}
}

func (f *validator) environment(at *field.Path, c *v1.Container) {
	for i, from := range c.EnvFrom {
		at := at.Child("envFrom").Index(i)
		f.reference(from.SecretRef != nil, at.Child("secretRef"), "secrets")
		f.reference(from.SecretRef == nil, at.Child("configMapRef"), "configmaps")
	}
	for i, env := range c.Env {
		at := at.Child("env").Index(i)
		check(f, at.Child("name"), env.Name, validation.IsRelaxedEnvVarName)
		if from := env.ValueFrom; from != nil {
			at := at.Child("valueFrom")
			exactlyOne(f, at, *from, "source")
			require(f, env.Value == "", at, "", "may not be specified when `value` is not empty")
			f.reference(from.SecretKeyRef != nil, at.Child("secretKeyRef"), "secrets")
			f.reference(from.ConfigMapKeyRef != nil, at.Child("configMapKeyRef"), "configmaps")
			f.fieldRef(at.Child("fieldRef"), from.FieldRef,
				"spec.nodeName", "spec.serviceAccountName", "status.hostIP", "status.hostIPs", "status.podIP", "status.podIPs")
			f.resourceRef(at.Child("resourceFieldRef"), from.ResourceFieldRef)
		}
	}
}

// fieldRef checks a reference to the pod's name, UID, one label or annotation, or one of the other fields.
func (f *validator) fieldRef(at *field.Path, ref *v1.ObjectFieldSelector, others ...string) {
	if ref == nil {
		return
	}
	oneOf(f, at.Child("apiVersion"), ref.APIVersion, "v1")
	if stem, key, ok := strings.Cut(ref.FieldPath, "['"); ok && strings.HasSuffix(key, "']") {
		oneOf(f, at.Child("fieldPath"), stem, "metadata.labels", "metadata.annotations")
		return
	}
	oneOf(f, at.Child("fieldPath"), ref.FieldPath, append([]string{"metadata.name", "metadata.namespace", "metadata.uid"}, others...)...)
}

func (f *validator) resourceRef(at *field.Path, ref *v1.ResourceFieldSelector) {
	if ref == nil {
		return
	}
	list, text, _ := strings.Cut(ref.Resource, ".")
	require(f, isStandard(v1.ResourceName(text)) && (list == "limits" || list == "requests"), at.Child("resource"), ref.Resource,
		"must be limits or requests of cpu, memory, ephemeral-storage or huge pages, such as limits.cpu")
	require(f, ref.Divisor.Sign() >= 0, at.Child("divisor"), ref.Divisor.String(), "must not be negative")
}

func (f *validator) ports(at *field.Path, ports []v1.ContainerPort, hostNetwork bool, hostPorts sets.Set[string]) {
	names := sets.New[string]()
	for i, port := range ports {
		at := at.Index(i)
		if port.Name != "" {
			check(f, at.Child("name"), port.Name, validation.IsValidPortName)
			f.unique(at.Child("name"), port.Name, names)
		}
		check(f, at.Child("containerPort"), int(port.ContainerPort), validation.IsValidPortNum)
		oneOf(f, at.Child("protocol"), port.Protocol, v1.ProtocolTCP, v1.ProtocolUDP, v1.ProtocolSCTP)
		if port.HostPort != 0 {
			check(f, at.Child("hostPort"), int(port.HostPort), validation.IsValidPortNum)
			f.unique(at.Child("hostPort"), fmt.Sprintf("%s/%s/%d", port.Protocol, port.HostIP, port.HostPort), hostPorts)
			require(f, !hostNetwork || port.HostPort == port.ContainerPort, at.Child("hostPort"), port.HostPort, "must match containerPort when hostNetwork is true")
		}
	}
}

// probe checks a probe. kills is true for a startup or liveness probe.
func (f *validator) probe(at *field.Path, p *v1.Probe, kills bool) {
	if p == nil {
		return
	}
	exactlyOne(f, at, p.ProbeHandler, "handler type")
	f.action(at, p.Exec, p.HTTPGet, p.TCPSocket)
	if p.GRPC != nil {
		check(f, at.Child("grpc", "port"), int(p.GRPC.Port), validation.IsValidPortNum)
	}
	least := min(p.InitialDelaySeconds, p.TimeoutSeconds, p.PeriodSeconds, p.SuccessThreshold, p.FailureThreshold)
	require(f, least >= 0, at, least, "times and thresholds must not be negative")
	require(f, !kills || p.SuccessThreshold == 1, at.Child("successThreshold"), p.SuccessThreshold, "must be 1")
	if grace := p.TerminationGracePeriodSeconds; grace != nil {
		require(f, kills && *grace > 0, at.Child("terminationGracePeriodSeconds"), *grace, "must be greater than 0, and not on a readiness probe")
	}
}

func (f *validator) hook(at *field.Path, h *v1.LifecycleHandler) {
	if h == nil {
		return
	}
	exactlyOne(f, at, *h, "handler type")
	f.action(at, h.Exec, h.HTTPGet, h.TCPSocket)
	if h.Sleep != nil {
		require(f, h.Sleep.Seconds >= 0, at.Child("sleep", "seconds"), h.Sleep.Seconds, "must not be negative")
	}
}

func (f *validator) action(at *field.Path, exec *v1.ExecAction, get *v1.HTTPGetAction, tcp *v1.TCPSocketAction) {
	f.addIf(exec != nil && len(exec.Command) == 0, field.Required(at.Child("exec", "command"), ""))
	if tcp != nil {
		f.port(at.Child("tcpSocket", "port"), tcp.Port)
	}
	if get != nil {
		f.port(at.Child("httpGet", "port"), get.Port)
		oneOf(f, at.Child("httpGet", "scheme"), get.Scheme, v1.URISchemeHTTP, v1.URISchemeHTTPS)
		for i, header := range get.HTTPHeaders {
			check(f, at.Child("httpGet", "httpHeaders").Index(i), header.Name, validation.IsHTTPHeaderName)
		}
	}
}

func (f *validator) port(at *field.Path, port intstr.IntOrString) {
	if port.Type == intstr.String {
		check(f, at, port.StrVal, validation.IsValidPortName)
	} else {
		check(f, at, port.IntValue(), validation.IsValidPortNum)
	}
}
