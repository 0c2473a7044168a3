package spec

import (
	"context"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// objects has one ConfigMap, "config", and the Secrets "secret" and "binary".
type objects struct{}

func (objects) ConfigMap(_ context.Context, _, name string) (*v1.ConfigMap, error) {
	if name != "config" {
		return nil, apierrors.NewNotFound(v1.Resource("configmap"), name)
	}
	return &v1.ConfigMap{Data: map[string]string{"A": "config", "B": "$(A)"}}, nil
}

func (objects) Secret(_ context.Context, _, name string) (*v1.Secret, error) {
	if name == "binary" {
		return &v1.Secret{Data: map[string][]byte{"latin": []byte("caf\xe9"), "nul": []byte("a\x00b"), "text": []byte("é\ufffd")}}, nil
	}
	if name != "secret" {
		return nil, apierrors.NewNotFound(v1.Resource("secret"), name)
	}
	return &v1.Secret{Data: map[string][]byte{"A": []byte("secret")}}, nil
}

func environmentOf(t *testing.T, spec string, services ...*v1.Service) (map[string]string, error) {
	t.Helper()
	pod := podFrom(t, spec)
	env, err := Environment(t.Context(), Node{}, pod, &pod.Spec.Containers[0], services, objects{}, nil)
	return EnvMap(env), err
}

func TestEnvironmentLayers(t *testing.T) {
	got, err := environmentOf(t, `
containers:
- name: a
  resources: {limits: {memory: 2Mi}}
  envFrom: [{configMapRef: {name: config}}, {secretRef: {name: secret}, prefix: S_}, {secretRef: {name: absent, optional: true}}]
  env:
  - {name: EARLY, value: $(A) $(LATE)}
  - {name: A, valueFrom: {secretKeyRef: {name: secret, key: A}}}
  - {name: B, valueFrom: {configMapKeyRef: {name: config, key: absent, optional: true}}}
  - {name: C, valueFrom: {configMapKeyRef: {name: absent, key: A, optional: true}}}
  - {name: LATE, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  - {name: MEMORY, valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: 1Mi}}}
  - {name: EMPTY}`)
	if err != nil {
		t.Fatal(err)
	}
	same(t, got, map[string]string{"A": "secret", "B": "$(A)", "S_A": "secret", "EARLY": "config $(LATE)", "LATE": "web", "MEMORY": "2", "EMPTY": ""})
}

func TestEnvironmentErrors(t *testing.T) {
	for container, want := range map[string]string{
		`envFrom: [{configMapRef: {name: absent}}]`:                                            `configmap "absent" not found`,
		`env: [{name: A, valueFrom: {secretKeyRef: {name: secret, key: k}}}]`:                  "couldn't find key k in Secret shop/secret",
		`env: [{name: A, value: x}` + strings.Repeat(`, {name: A, value: $(A)$(A)}`, 60) + `]`: "exceeds 6 MiB",
	} {
		_, err := environmentOf(t, "containers: [{"+container+"}]")
		fails(t, err, want)
	}
}

func TestAValueThatWouldBeAlteredIsRefusedByName(t *testing.T) {
	const all = `envFrom: [{secretRef: {name: binary}}]`
	for container, want := range map[string]string{
		`env: [{name: A, valueFrom: {secretKeyRef: {name: binary, key: latin}}}]`: `variable "A": key latin in Secret shop/binary is not valid UTF-8`,
		`env: [{name: A, valueFrom: {secretKeyRef: {name: binary, key: nul}}}]`:   `variable "A": key nul in Secret shop/binary has a NUL byte`,
		all: "key latin in Secret shop/binary",
		all + `, env: [{name: A, value: $(latin)}, {name: latin}, {name: nul}]`: `variable "A": its value is not valid UTF-8`,
	} {
		_, err := environmentOf(t, "containers: [{"+container+"}]")
		fails(t, err, want)
	}
	got, err := environmentOf(t, "containers: [{"+all+", env: [{name: latin}, {name: nul}]}]")
	if err != nil {
		t.Fatalf("values that never reach the container: %v", err)
	}
	same(t, got, map[string]string{"latin": "", "nul": "", "text": "é\ufffd"})
}

func TestAnAddressThatIsNotKnownYetIsNeverEmptyInSilence(t *testing.T) {
	for _, path := range []string{"status.hostIP", "status.hostIPs"} {
		pod := podFrom(t, `containers: [{env: [{name: A, valueFrom: {fieldRef: {fieldPath: `+path+`}}}]}]`)
		pod.Status = v1.PodStatus{}
		_, err := Environment(t.Context(), Node{}, pod, &pod.Spec.Containers[0], nil, objects{}, nil)
		fails(t, err, `variable "A": host IP unknown`)
	}
	pod := podFrom(t, `containers: [{env: [{name: A, valueFrom: {fieldRef: {fieldPath: status.podIPs}}}, {name: B}]}]`)
	pod.Status = v1.PodStatus{}
	same(t, EmptyPodIPVariables(pod, &pod.Spec.Containers[0]), []string{"A"})
	pod.Status.PodIP = "10.0.0.2"
	same(t, len(EmptyPodIPVariables(pod, &pod.Spec.Containers[0])), 0)
}

func TestCommandLineIsBounded(t *testing.T) {
	_, _, err := expandCommand(&v1.Container{Args: []string{strings.Repeat("$(A)", 1<<16)}}, map[string]string{"A": strings.Repeat("x", 1<<20)})
	fails(t, err, "more than 6 MiB")
}

func TestServiceVariables(t *testing.T) {
	service := func(namespace, name, ip string, ports ...v1.ServicePort) *v1.Service {
		return &v1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}, Spec: v1.ServiceSpec{ClusterIP: ip, Ports: ports}}
	}
	services := []*v1.Service{
		service("default", "kubernetes", "10.0.0.1"),
		service("shop", "my-dns", "fd00::1", v1.ServicePort{Name: "dns-udp", Port: 53, Protocol: v1.ProtocolUDP}),
		service("shop", "headless", v1.ClusterIPNone),
		service("other", "hidden", "10.0.0.3"),
	}
	got, err := environmentOf(t, `containers: [{env: [{name: MY_DNS_PORT, value: $(MY_DNS_SERVICE_PORT)}]}]`, services...)
	if err != nil {
		t.Fatal(err)
	}
	same(t, got, map[string]string{
		"KUBERNETES_SERVICE_HOST": "10.0.0.1",
		"MY_DNS_SERVICE_HOST":     "fd00::1", "MY_DNS_SERVICE_PORT": "53", "MY_DNS_SERVICE_PORT_DNS_UDP": "53", "MY_DNS_PORT": "53",
		"MY_DNS_PORT_53_UDP": "udp://[fd00::1]:53", "MY_DNS_PORT_53_UDP_PROTO": "udp", "MY_DNS_PORT_53_UDP_PORT": "53", "MY_DNS_PORT_53_UDP_ADDR": "fd00::1",
	})
	same(t, serviceVariables(podFrom(t, `enableServiceLinks: false`), services), map[string]string{"KUBERNETES_SERVICE_HOST": "10.0.0.1"})
	own := []*v1.Service{service("shop", "kubernetes", "10.0.0.9"), services[0]}
	same(t, serviceVariables(podFrom(t, `{}`), own), map[string]string{"KUBERNETES_SERVICE_HOST": "10.0.0.9"})
}
