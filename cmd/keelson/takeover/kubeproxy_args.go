package takeover

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/agent/node"
	"keelson/cri/spec"
	"keelson/internal/expand"
	"keelson/internal/podspec"
)

// kubeProxyArgs returns the arguments that kube-proxy gets in a container, with its variables replaced.
func kubeProxyArgs(ctx context.Context, pod *v1.Pod, c *v1.Container, objects spec.Objects) ([]string, error) {
	line := slices.Concat(c.Command, c.Args)
	var vars map[string]string
	if slices.ContainsFunc(line, hasSubstitution) {
		env, err := spec.Environment(ctx, spec.Node{}, pod, c, nil, objects, noFiles)
		if err != nil {
			return nil, err
		}
		vars = spec.EnvMap(env)
	}
	line, fits := expand.Words(line, vars, maxFileSize)
	args, found := podspec.KubeProxyArgs(line, vars)
	if !fits || !found {
		return nil, errors.New("its command cannot be read once its variables are replaced")
	}
	for i, arg := range args {
		flag, _, joined := strings.Cut(arg, "=")
		if !joined && i > 0 {
			flag = args[i-1]
		}
		if strings.Count(arg, "$(") > strings.Count(arg, ")") || strings.Count(arg, "`")%2 == 1 {
			return nil, fmt.Errorf("the flags after %q cannot be told from the command that it runs", arg)
		}
		// The copy leaves these out, so their values do not matter.
		if hasSubstitution(arg) && !slices.Contains([]string{"--hostname-override", "--kubeconfig", "--master"}, flag) {
			return nil, fmt.Errorf("the value of %q is known only inside the container", arg)
		}
	}
	return args, nil
}

func hasSubstitution(word string) bool { return strings.ContainsAny(word, "$`") }

// podObjects reads what a pod's variables refer to.
type podObjects struct{ client *apiClient }

func (o podObjects) ConfigMap(ctx context.Context, namespace, name string) (*v1.ConfigMap, error) {
	return o.client.ConfigMaps(namespace).Get(ctx, name, metav1.GetOptions{})
}

func (o podObjects) Secret(ctx context.Context, namespace, name string) (*v1.Secret, error) {
	return o.client.Secrets(namespace).Get(ctx, name, metav1.GetOptions{})
}

// placedOn returns a pod with the fields that it would have on a node's own network.
func placedOn(on *v1.Node, pod *v1.Pod) *v1.Pod {
	pod = pod.DeepCopy()
	pod.Namespace, pod.Spec.NodeName, pod.Status = metav1.NamespaceSystem, on.Name, v1.PodStatus{}
	for i, ip := range node.HostIPs(on.Status.Addresses) {
		if i == 0 {
			pod.Status.HostIP, pod.Status.PodIP = ip, ip
		}
		pod.Status.HostIPs = append(pod.Status.HostIPs, v1.HostIP{IP: ip})
		pod.Status.PodIPs = append(pod.Status.PodIPs, v1.PodIP{IP: ip})
	}
	return pod
}

func noFiles(context.Context, *v1.Pod, string, string, int64) ([]byte, error) {
	return nil, errors.New("a fileKeyRef is known only inside the pod")
}
