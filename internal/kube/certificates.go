package kube

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	certificatesv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
)

const (
	trustBundles = "clustertrustbundles"
	podRequests  = "podcertificaterequests"
)

// certificatesVersion names a version of certificates.k8s.io. Before 1.37, trust bundles and pod
// certificates are served only in v1beta1 or v1alpha1.
func certificatesVersion(version string) schema.GroupVersion {
	return schema.GroupVersion{Group: certificatesv1.GroupName, Version: version}
}

// addEarlyCertificates registers the types of v1 under an earlier version. They have the same
// field names and numbers there, so the packages of those versions need not be linked.
func addEarlyCertificates(version string) func(*runtime.Scheme) error {
	return func(scheme *runtime.Scheme) error {
		scheme.AddKnownTypes(certificatesVersion(version),
			&certificatesv1.ClusterTrustBundle{}, &certificatesv1.ClusterTrustBundleList{},
			&certificatesv1.PodCertificateRequest{}, &certificatesv1.PodCertificateRequestList{})
		metav1.AddToGroupVersion(scheme, certificatesVersion(version))
		return nil
	}
}

// inServedVersion makes a request in the newest version that has the resource. It remembers nothing,
// because the answer changes during an upgrade, and then differs between API servers.
func inServedVersion[T any](resource string, request func(schema.GroupVersion) (T, error)) (reply T, err error) {
	for _, version := range []string{"v1", "v1beta1", "v1alpha1"} {
		if reply, err = request(certificatesVersion(version)); !isUnserved(err) {
			return reply, err
		}
	}
	return reply, fmt.Errorf("the API server serves no version of %s.%s", resource, certificatesv1.GroupName)
}

// isUnserved tells a missing route from a missing object, such as the request's namespace, which the error names.
func isUnserved(err error) bool {
	status, ok := errors.AsType[*apierrors.StatusError](err)
	return ok && apierrors.IsNotFound(err) && (status.ErrStatus.Details == nil || status.ErrStatus.Details.Name == "")
}

// A servedSource is a Source in whichever version of certificates.k8s.io has its resource.
type servedSource[L runtime.Object] struct {
	resource string
	in       func(schema.GroupVersion) Source[L]
}

func (s servedSource[L]) List(ctx context.Context, options metav1.ListOptions) (L, error) {
	return inServedVersion(s.resource, func(version schema.GroupVersion) (L, error) { return s.in(version).List(ctx, options) })
}

func (s servedSource[L]) Watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	return inServedVersion(s.resource, func(version schema.GroupVersion) (watch.Interface, error) { return s.in(version).Watch(ctx, options) })
}

func (c *Client) ClusterTrustBundles() Source[*certificatesv1.ClusterTrustBundleList] {
	type list = certificatesv1.ClusterTrustBundleList
	return servedSource[*list]{trustBundles, func(version schema.GroupVersion) Source[*list] {
		return resource[certificatesv1.ClusterTrustBundle, list](c, version, trustBundles, "")
	}}
}

func (c *Client) PodCertificateRequests(namespace string) Source[*certificatesv1.PodCertificateRequestList] {
	type list = certificatesv1.PodCertificateRequestList
	return servedSource[*list]{podRequests, func(version schema.GroupVersion) Source[*list] {
		return resource[certificatesv1.PodCertificateRequest, list](c, version, podRequests, namespace)
	}}
}

// A KeyProof is what API servers before 1.36 take in place of a PodCertificateRequest's PKCS #10 request.
type KeyProof struct {
	PKIXPublicKey     []byte `json:"pkixPublicKey"`
	ProofOfPossession []byte `json:"proofOfPossession"`
}

// CreatePodCertificateRequest creates a request, and returns its name. It calls prove only for a server that needs that.
func (c *Client) CreatePodCertificateRequest(ctx context.Context, request *certificatesv1.PodCertificateRequest, prove func() (KeyProof, error)) (string, error) {
	return inServedVersion(podRequests, func(version schema.GroupVersion) (string, error) {
		created := &certificatesv1.PodCertificateRequest{}
		err := c.groups[version].Post().Namespace(request.Namespace).Resource(podRequests).Body(request).Do(ctx).Into(created)
		if version == certificatesv1.SchemeGroupVersion || !apierrors.IsInvalid(err) {
			return created.Name, err
		}
		proof, err := prove()
		if err != nil {
			return "", err
		}
		spec := struct {
			certificatesv1.PodCertificateRequestSpec
			KeyProof
		}{request.Spec, proof}
		spec.StubPKCS10Request = nil
		body, err := json.Marshal(map[string]any{"metadata": request.ObjectMeta, "spec": spec})
		if err != nil {
			return "", err
		}
		// The server would warn of the empty stubPKCS10Request, which it does not know.
		err = c.groups[version].Post().Namespace(request.Namespace).Resource(podRequests).Param("fieldValidation", metav1.FieldValidationIgnore).
			SetHeader("Content-Type", runtime.ContentTypeJSON).Body(body).Do(ctx).Into(created)
		return created.Name, err
	})
}
