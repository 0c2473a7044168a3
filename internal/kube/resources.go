package kube

import (
	"context"
	"encoding/json"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	certificatesv1 "k8s.io/api/certificates/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	nodev1 "k8s.io/api/node/v1"
	resourcev1 "k8s.io/api/resource/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	"k8s.io/client-go/gentype"

	"keelson/internal/networkpolicy"
)

// An Object is an API object with metadata.
type Object interface {
	runtime.Object
	metav1.Object
}

// objectPointer is satisfied by *T, if that is an Object.
type objectPointer[T any] interface {
	*T
	Object
}

// resource returns the typed client for one resource. For a namespaced one, an empty namespace means all namespaces.
func resource[T, L any, PT objectPointer[T], PL interface {
	*L
	runtime.Object
}](c *Client, group schema.GroupVersion, name, namespace string) *gentype.ClientWithList[PT, PL] {
	return gentype.NewClientWithList(name, c.groups[group], c.parameters, namespace,
		func() PT { return new(T) }, func() PL { return new(L) })
}

func (c *Client) Pods(namespace string) *gentype.ClientWithList[*v1.Pod, *v1.PodList] {
	return resource[v1.Pod, v1.PodList](c, v1.SchemeGroupVersion, "pods", namespace)
}

func (c *Client) Nodes() *gentype.ClientWithList[*v1.Node, *v1.NodeList] {
	return resource[v1.Node, v1.NodeList](c, v1.SchemeGroupVersion, "nodes", "")
}

func (c *Client) Services(namespace string) *gentype.ClientWithList[*v1.Service, *v1.ServiceList] {
	return resource[v1.Service, v1.ServiceList](c, v1.SchemeGroupVersion, "services", namespace)
}

func (c *Client) ConfigMaps(namespace string) *gentype.ClientWithList[*v1.ConfigMap, *v1.ConfigMapList] {
	return resource[v1.ConfigMap, v1.ConfigMapList](c, v1.SchemeGroupVersion, "configmaps", namespace)
}

func (c *Client) Secrets(namespace string) *gentype.ClientWithList[*v1.Secret, *v1.SecretList] {
	return resource[v1.Secret, v1.SecretList](c, v1.SchemeGroupVersion, "secrets", namespace)
}

func (c *Client) ServiceAccounts(namespace string) *gentype.ClientWithList[*v1.ServiceAccount, *v1.ServiceAccountList] {
	return resource[v1.ServiceAccount, v1.ServiceAccountList](c, v1.SchemeGroupVersion, "serviceaccounts", namespace)
}

func (c *Client) Events(namespace string) *gentype.ClientWithList[*v1.Event, *v1.EventList] {
	return resource[v1.Event, v1.EventList](c, v1.SchemeGroupVersion, "events", namespace)
}

func (c *Client) PersistentVolumes() *gentype.ClientWithList[*v1.PersistentVolume, *v1.PersistentVolumeList] {
	return resource[v1.PersistentVolume, v1.PersistentVolumeList](c, v1.SchemeGroupVersion, "persistentvolumes", "")
}

func (c *Client) PersistentVolumeClaims(namespace string) *gentype.ClientWithList[*v1.PersistentVolumeClaim, *v1.PersistentVolumeClaimList] {
	return resource[v1.PersistentVolumeClaim, v1.PersistentVolumeClaimList](c, v1.SchemeGroupVersion, "persistentvolumeclaims", namespace)
}

func (c *Client) Leases(namespace string) *gentype.ClientWithList[*coordinationv1.Lease, *coordinationv1.LeaseList] {
	return resource[coordinationv1.Lease, coordinationv1.LeaseList](c, coordinationv1.SchemeGroupVersion, "leases", namespace)
}

func (c *Client) EndpointSlices(namespace string) *gentype.ClientWithList[*discoveryv1.EndpointSlice, *discoveryv1.EndpointSliceList] {
	return resource[discoveryv1.EndpointSlice, discoveryv1.EndpointSliceList](c, discoveryv1.SchemeGroupVersion, "endpointslices", namespace)
}

func (c *Client) Namespaces() *gentype.ClientWithList[*v1.Namespace, *v1.NamespaceList] {
	return resource[v1.Namespace, v1.NamespaceList](c, v1.SchemeGroupVersion, "namespaces", "")
}

func (c *Client) NetworkPolicies() *gentype.ClientWithList[*networkpolicy.Policy, *networkpolicy.List] {
	return resource[networkpolicy.Policy, networkpolicy.List](c, networkpolicy.GroupVersion(), "networkpolicies", "")
}

func (c *Client) RuntimeClasses() *gentype.ClientWithList[*nodev1.RuntimeClass, *nodev1.RuntimeClassList] {
	return resource[nodev1.RuntimeClass, nodev1.RuntimeClassList](c, nodev1.SchemeGroupVersion, "runtimeclasses", "")
}

func (c *Client) CSIDrivers() *gentype.ClientWithList[*storagev1.CSIDriver, *storagev1.CSIDriverList] {
	return resource[storagev1.CSIDriver, storagev1.CSIDriverList](c, storagev1.SchemeGroupVersion, "csidrivers", "")
}

func (c *Client) CSINodes() *gentype.ClientWithList[*storagev1.CSINode, *storagev1.CSINodeList] {
	return resource[storagev1.CSINode, storagev1.CSINodeList](c, storagev1.SchemeGroupVersion, "csinodes", "")
}

func (c *Client) VolumeAttachments() *gentype.ClientWithList[*storagev1.VolumeAttachment, *storagev1.VolumeAttachmentList] {
	return resource[storagev1.VolumeAttachment, storagev1.VolumeAttachmentList](c, storagev1.SchemeGroupVersion, "volumeattachments", "")
}

func (c *Client) ResourceClaims(namespace string) *gentype.ClientWithList[*resourcev1.ResourceClaim, *resourcev1.ResourceClaimList] {
	return resource[resourcev1.ResourceClaim, resourcev1.ResourceClaimList](c, resourcev1.SchemeGroupVersion, "resourceclaims", namespace)
}

func (c *Client) ResourceSlices() *gentype.ClientWithList[*resourcev1.ResourceSlice, *resourcev1.ResourceSliceList] {
	return resource[resourcev1.ResourceSlice, resourcev1.ResourceSliceList](c, resourcev1.SchemeGroupVersion, "resourceslices", "")
}

func (c *Client) CertificateSigningRequests() *gentype.ClientWithList[*certificatesv1.CertificateSigningRequest, *certificatesv1.CertificateSigningRequestList] {
	return resource[certificatesv1.CertificateSigningRequest, certificatesv1.CertificateSigningRequestList](c, certificatesv1.SchemeGroupVersion, "certificatesigningrequests", "")
}

// ProxyToNode gets a path from a node's port 10250 through the API server. It returns the body even with an error.
func (c *Client) ProxyToNode(ctx context.Context, node, path string) ([]byte, error) {
	return c.groups[v1.SchemeGroupVersion].Get().Resource("nodes").Name(node).SubResource("proxy").Suffix(path).
		SetHeader("Accept", runtime.ContentTypeJSON).DoRaw(ctx)
}

// CreateToken requests a service account token.
func (c *Client) CreateToken(ctx context.Context, namespace, account string, request *authenticationv1.TokenRequest) (*authenticationv1.TokenRequest, error) {
	reply := &authenticationv1.TokenRequest{}
	err := c.groups[v1.SchemeGroupVersion].Post().
		Namespace(namespace).Resource("serviceaccounts").Name(account).SubResource("token").
		Body(request).Do(ctx).Into(reply)
	return reply, err
}

// ReviewToken creates a TokenReview, which authenticates a bearer token.
func (c *Client) ReviewToken(ctx context.Context, review *authenticationv1.TokenReview) (*authenticationv1.TokenReview, error) {
	reply := &authenticationv1.TokenReview{}
	err := c.groups[authenticationv1.SchemeGroupVersion].Post().Resource("tokenreviews").Body(review).Do(ctx).Into(reply)
	return reply, err
}

// ReviewAccess creates a SubjectAccessReview, which authorizes a request.
func (c *Client) ReviewAccess(ctx context.Context, review *authorizationv1.SubjectAccessReview) (*authorizationv1.SubjectAccessReview, error) {
	reply := &authorizationv1.SubjectAccessReview{}
	err := c.groups[authorizationv1.SchemeGroupVersion].Post().Resource("subjectaccessreviews").Body(review).Do(ctx).Into(reply)
	return reply, err
}

// StrategicPatch returns the strategic merge patch that turns before into after. It has no resource version, so it
// cannot conflict with other writers, and it leaves their fields and conditions alone. It does include the UID, so the
// API server rejects it as invalid if the object has been recreated under the same name.
func StrategicPatch[T any, PT objectPointer[T]](before, after PT) ([]byte, error) {
	withoutUID := *before
	PT(&withoutUID).SetUID("")
	PT(&withoutUID).SetResourceVersion(after.GetResourceVersion())
	from, err := json.Marshal(&withoutUID)
	if err != nil {
		return nil, err
	}
	to, err := json.Marshal(after)
	if err != nil {
		return nil, err
	}
	return strategicpatch.CreateTwoWayMergePatch(from, to, after)
}
