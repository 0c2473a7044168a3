package takeover

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	authorizationv1 "k8s.io/api/authorization/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"keelson/agent/config"
	"keelson/internal/kube"
	"keelson/internal/reload"
)

const (
	// proxyLabel marks the nodes that kube-proxy keeps off. A node may set it on itself.
	proxyLabel = "keelson/proxy"
	// roleName is the name of the ClusterRole and its binding in deploy/node-rbac.yaml.
	roleName     = "keelson:node-proxy"
	grantCommand = "kubectl create clusterrole " + roleName + " --verb=list,watch --resource=endpointslices.discovery.k8s.io && " +
		"kubectl create clusterrolebinding " + roleName + " --clusterrole=" + roleName + " --group=system:nodes"
)

type access = authorizationv1.ResourceAttributes

// An apiClient calls the API server under one identity. Kinds that the daemon never needs are sent as plain JSON, so
// that their Go types are not linked and cost no memory.
type apiClient struct{ *kube.Client }

// connect reads a kubeconfig. If it is the kubelet's, node is the kubelet's configuration, and otherwise nil.
func connect(kubeconfig string, node *config.Config) (*apiClient, error) {
	connection, err := kube.ReadConfig(&reload.Files{}, kubeconfig)
	if err != nil {
		return nil, err
	}
	if node != nil && node.RotateCertificates {
		// The kubeconfig's own certificate may have expired long ago.
		if pair, err := os.ReadFile(filepath.Join(node.CertDir, "kubelet-client-current.pem")); err == nil {
			connection.CertData, connection.KeyData = pair, pair
		}
	}
	connection.ContentType, connection.Timeout = runtime.ContentTypeJSON, callTimeout
	client, err := kube.New(connection)
	if err != nil {
		return nil, err
	}
	return &apiClient{client}, nil
}

func (a *apiClient) raw() rest.Interface { return a.Nodes().GetClient() }

func (a *apiClient) podsOn(ctx context.Context, node string) ([]v1.Pod, error) {
	list, err := a.Pods("").List(ctx, metav1.ListOptions{FieldSelector: "spec.nodeName=" + node})
	if err != nil {
		return nil, fmt.Errorf("list the pods of %s: %w", node, err)
	}
	return list.Items, nil
}

// canWatchServices returns an error unless this identity may list and watch Services and EndpointSlices.
func (a *apiClient) canWatchServices(ctx context.Context) error {
	return a.can(ctx, "ask what the node may do: %w", "the node may not %s %s, as the proxy half must",
		access{Verb: "list", Resource: "services"},
		access{Verb: "watch", Resource: "services"},
		access{Verb: "list", Group: "discovery.k8s.io", Resource: "endpointslices"},
		access{Verb: "watch", Group: "discovery.k8s.io", Resource: "endpointslices"})
}

// canWatchPolicies returns an error unless this identity may list and watch all that network policies need.
func (a *apiClient) canWatchPolicies(ctx context.Context) error {
	var wanted []access
	for _, verb := range []string{"list", "watch"} {
		wanted = append(wanted, access{Verb: verb, Group: "networking.k8s.io", Resource: "networkpolicies"},
			access{Verb: verb, Resource: "pods"}, access{Verb: verb, Resource: "namespaces"})
	}
	return a.can(ctx, "ask what the node may do: %w", "the node may not %s %s, so new pods would wait for network policies", wanted...)
}

// canAdminister returns an error unless this identity may make all of these changes.
func (a *apiClient) canAdminister(ctx context.Context, changes ...access) error {
	return a.can(ctx, "--admin-kubeconfig: %w", "--admin-kubeconfig may not %s %s", changes...)
}

// can reviews each access. failed formats a request's error, and denied the first verb and resource that are refused.
func (a *apiClient) can(ctx context.Context, failed, denied string, wanted ...access) error {
	for _, what := range wanted {
		review := &authorizationv1.SelfSubjectAccessReview{Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &what}}
		body, _ := json.Marshal(review) // it holds only strings
		if err := a.post("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", body).Do(ctx).Into(review); err != nil {
			return fmt.Errorf(failed, err)
		} else if !review.Status.Allowed {
			return fmt.Errorf(denied, what.Verb, what.Resource)
		}
	}
	return nil
}

func (a *apiClient) post(path string, body []byte) *rest.Request {
	return a.raw().Post().AbsPath(path).SetHeader("Content-Type", runtime.ContentTypeJSON).Body(body)
}

// grant creates the ClusterRole and binding that let all nodes list and watch EndpointSlices.
func (a *apiClient) grant(ctx context.Context) error {
	const name = `{"metadata": {"name": "` + roleName + `"}, `
	for _, object := range [][2]string{
		{"clusterroles", name + `"rules": [{"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["list", "watch"]}]}`},
		{"clusterrolebindings", name + `"roleRef": {"kind": "ClusterRole", "name": "` + roleName + `"}, "subjects": [{"kind": "Group", "name": "system:nodes"}]}`},
	} {
		err := a.post("/apis/rbac.authorization.k8s.io/v1/"+object[0], []byte(object[1])).Do(ctx).Error()
		if err != nil && !apierrors.IsAlreadyExists(err) {
			return err
		}
	}
	return nil
}

// label sets proxyLabel to a JSON value, or with null removes it.
func (a *apiClient) label(ctx context.Context, node, value string) error {
	patch := fmt.Appendf(nil, `{"metadata": {"labels": {%q: %s}}}`, proxyLabel, value)
	_, err := a.Nodes().Patch(ctx, node, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}

func daemonSetPath(name string) string {
	return "/apis/apps/v1/namespaces/" + metav1.NamespaceSystem + "/daemonsets/" + name
}

func (a *apiClient) template(ctx context.Context, daemonSet string) (v1.PodSpec, error) {
	result := a.raw().Get().AbsPath(daemonSetPath(daemonSet)).Do(ctx)
	if err := result.Error(); err != nil {
		return v1.PodSpec{}, fmt.Errorf("read the DaemonSet %s: %w", daemonSet, err)
	}
	body, _ := result.Raw() // its error is the one above
	var object struct {
		Spec struct{ Template v1.PodTemplateSpec }
	}
	err := json.Unmarshal(body, &object)
	return object.Spec.Template.Spec, err
}

func (a *apiClient) patchDaemonSet(ctx context.Context, name, patch string) error {
	return a.raw().Patch(types.MergePatchType).AbsPath(daemonSetPath(name)).Body([]byte(patch)).Do(ctx).Error()
}

// avoidancePatch returns the merge patch that keeps a DaemonSet with this affinity
// off the labelled nodes, or "" if it keeps off them already.
func avoidancePatch(affinity *v1.Affinity) string {
	terms := []v1.NodeSelectorTerm{{}}
	if affinity != nil && affinity.NodeAffinity != nil && affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution != nil {
		terms = affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.DeepCopy().NodeSelectorTerms
	}
	avoid := v1.NodeSelectorRequirement{Key: proxyLabel, Operator: v1.NodeSelectorOpDoesNotExist}
	changed := false
	// A node need match only one term, so each must have it.
	for i, term := range terms {
		if !slices.ContainsFunc(term.MatchExpressions, func(r v1.NodeSelectorRequirement) bool { return r.Key == avoid.Key && r.Operator == avoid.Operator }) {
			terms[i].MatchExpressions, changed = append(term.MatchExpressions, avoid), true
		}
	}
	if !changed {
		return ""
	}
	text, _ := json.Marshal(v1.NodeSelector{NodeSelectorTerms: terms}) // it holds only strings
	return `{"spec":{"template":{"spec":{"affinity":{"nodeAffinity":{"requiredDuringSchedulingIgnoredDuringExecution":` + string(text) + `}}}}}}`
}
