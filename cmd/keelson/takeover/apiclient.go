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

// An apiClient calls the API server under one identity. Kinds that the daemon never needs are sent as plain JSON, so
// that their Go types are not linked and cost no memory.
type apiClient struct{ *kube.Client }

func connect(kubeconfig string, edit func(*rest.Config)) (*apiClient, error) {
	connection, err := kube.ReadConfig(&reload.Files{}, kubeconfig)
	if err != nil {
		return nil, err
	}
	edit(connection)
	connection.ContentType, connection.Timeout = runtime.ContentTypeJSON, callTimeout
	client, err := kube.New(connection)
	if err != nil {
		return nil, err
	}
	return &apiClient{client}, nil
}

func connectAsNode(cfg *config.Config) (*apiClient, error) {
	return connect(cfg.Kubeconfig, func(c *rest.Config) {
		// The kubeconfig's own certificate may have expired long ago.
		if pair, err := os.ReadFile(filepath.Join(cfg.CertDir, "kubelet-client-current.pem")); err == nil && cfg.RotateCertificates {
			c.CertData, c.KeyData = pair, pair
		}
	})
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
	for _, wanted := range [][2]string{{"", "services"}, {"discovery.k8s.io", "endpointslices"}} {
		for _, verb := range []string{"list", "watch"} {
			allowed, err := a.can(ctx, authorizationv1.ResourceAttributes{Verb: verb, Group: wanted[0], Resource: wanted[1]})
			if err != nil {
				return fmt.Errorf("ask what the node may do: %w", err)
			}
			if !allowed {
				return fmt.Errorf("the node may not %s %s, as the proxy half must", verb, wanted[1])
			}
		}
	}
	return nil
}

// canAdminister returns an error unless this identity may make all of these changes.
func (a *apiClient) canAdminister(ctx context.Context, changes ...authorizationv1.ResourceAttributes) error {
	for _, change := range changes {
		if allowed, err := a.can(ctx, change); err != nil {
			return fmt.Errorf("--admin-kubeconfig: %w", err)
		} else if !allowed {
			return fmt.Errorf("--admin-kubeconfig may not %s %s", change.Verb, change.Resource)
		}
	}
	return nil
}

func (a *apiClient) can(ctx context.Context, what authorizationv1.ResourceAttributes) (bool, error) {
	review := &authorizationv1.SelfSubjectAccessReview{Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &what}}
	body, err := json.Marshal(review)
	if err == nil {
		err = a.post("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", body).Do(ctx).Into(review)
	}
	return review.Status.Allowed, err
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
