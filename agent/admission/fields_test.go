package admission

import (
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
)

// fieldsOf134 reads what a pod can set on a default cluster of 1.34: on each line, a type and its fields.
func fieldsOf134(t *testing.T) map[string]bool {
	text, err := os.ReadFile("testdata/fields-1.34.txt")
	if err != nil {
		t.Fatal(err)
	}
	known := map[string]bool{}
	for line := range strings.Lines(string(text)) {
		words := strings.Fields(line)
		for _, field := range words[1:] {
			known[words[0]+"."+field] = true
		}
	}
	return known
}

// enter returns what lies behind a value's pointers and lists, and makes it if need be.
func enter(v reflect.Value) reflect.Value {
	switch v.Kind() {
	case reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		return enter(v.Elem())
	case reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		return enter(v.Index(0))
	}
	return v
}

// When the API's module gains a field, this fails until the field is refused, or listed here with a reason.
func TestEveryFieldNewerThan134IsRefusedByNameWhereverItOccurs(t *testing.T) {
	notForNodes := []string{
		"PodSpec.SchedulingGroup",    // the scheduler's
		"PodSpec.EvictionResponders", // read by the controller of eviction requests
		// The API server forbids these two.
		"EphemeralContainerCommon.RestartPolicy", "EphemeralContainerCommon.RestartPolicyRules",
	}
	known, pod, refused := fieldsOf134(t), &v1.Pod{}, 0
	for _, implemented := range []string{
		"PodSpec.HostnameOverride",
		"Container.RestartPolicy", "Container.RestartPolicyRules", "ContainerRestartRule.Action", "ContainerRestartRule.ExitCodes",
		"ContainerRestartRuleOnExitCodes.Operator", "ContainerRestartRuleOnExitCodes.Values",
		"EnvVarSource.FileKeyRef", "FileKeySelector.VolumeName", "FileKeySelector.Path", "FileKeySelector.Key", "FileKeySelector.Optional",
		"VolumeProjection.ClusterTrustBundle", "ClusterTrustBundleProjection.Name", "ClusterTrustBundleProjection.SignerName",
		"ClusterTrustBundleProjection.LabelSelector", "ClusterTrustBundleProjection.Optional", "ClusterTrustBundleProjection.Path",
		"VolumeProjection.PodCertificate", "PodCertificateProjection.SignerName", "PodCertificateProjection.KeyType",
		"PodCertificateProjection.MaxExpirationSeconds", "PodCertificateProjection.CredentialBundlePath", "PodCertificateProjection.KeyPath",
		"PodCertificateProjection.CertificateChainPath", "PodCertificateProjection.UserAnnotations",
	} {
		known[implemented] = true
	}
	var walk func(v reflect.Value, path string)
	walk = func(v reflect.Value, path string) {
		if v.Kind() != reflect.Struct || v.Type().PkgPath() != reflect.TypeFor[v1.Pod]().PkgPath() {
			return
		}
		for i := range v.NumField() {
			field := v.Type().Field(i)
			key, at := v.Type().Name()+"."+field.Name, path+"."+field.Name
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			value := enter(v.Field(i))
			result := checkFields(pod)
			switch {
			case known[key] || slices.Contains(notForNodes, key):
				if result.Reason != "" {
					t.Errorf("%s is refused: %s", at, result.Message)
				}
				if known[key] {
					walk(value, at)
				}
			case result.Reason != ReasonUnsupported || !strings.HasSuffix(result.Message, "."+name):
				t.Errorf("%s (%s) is newer than 1.34, and is not refused by name: %q", at, key, result.Message)
			default:
				refused++
			}
			v.Field(i).SetZero()
		}
	}
	walk(reflect.ValueOf(&pod.Spec).Elem(), "Spec")
	if refused == 0 {
		t.Error("the walk met no newer field")
	}
}

func TestNewerUsesOfAPodAreRefusedByName(t *testing.T) {
	for text, want := range map[string]string{
		"spec: {hostNetwork: true, hostUsers: false}":                              "spec.hostUsers",
		"status: {nodeAllocatableResourceClaimStatuses: [resourceClaimName: a]}":   "status.nodeAllocatableResourceClaimStatuses",
		"spec: {initContainers: [restartPolicy: Always], hostUsers: false}":        "",
		"spec: {containers: [readinessProbe: {httpGet: {protocol: HTTP1}}]}":       "",
		"spec: {containers: [readinessProbe: {grpc: {port: 1, mode: Plaintext}}]}": "",
	} {
		if got := checkFields(decode[v1.Pod](t, text)).Message; !strings.Contains(got, want) || (got == "") != (want == "") {
			t.Errorf("%s: got %q, want %q", text, got, want)
		}
	}
}
