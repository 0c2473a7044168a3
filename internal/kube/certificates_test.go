package kube

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	certificatesv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
)

func TestCertificatesFollowTheServedVersion(t *testing.T) {
	type release struct{ version, keyField string }
	var served atomic.Pointer[release]
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		now := served.Load()
		apiVersion := "certificates.k8s.io/" + now.version
		if !strings.HasPrefix(r.URL.Path, "/apis/"+apiVersion+"/") {
			http.NotFound(w, r)
			return
		}
		var body struct{ Spec map[string]any }
		_ = json.NewDecoder(r.Body).Decode(&body) // a list has none
		code, reply := http.StatusOK, fmt.Sprintf(`{"apiVersion": %q, "kind": "PodCertificateRequest", "metadata": {"name": "req-1"}}`, apiVersion)
		switch {
		case r.Method == http.MethodGet:
			reply = fmt.Sprintf(`{"apiVersion": %q, "kind": "ClusterTrustBundleList", "items": [{"spec": {"trustBundle": "roots"}}]}`, apiVersion)
		case strings.Contains(r.URL.Path, "/gone/"):
			code, reply = http.StatusNotFound, `{"apiVersion": "v1", "kind": "Status", "status": "Failure", "reason": "NotFound", "message": "no namespace", "details": {"name": "gone"}}`
		case body.Spec[now.keyField] == nil || body.Spec["signerName"] != "a.test/ca":
			code, reply = http.StatusUnprocessableEntity, `{"apiVersion": "v1", "kind": "Status", "status": "Failure", "reason": "Invalid"}`
		}
		w.Header().Set("Content-Type", runtime.ContentTypeJSON)
		w.WriteHeader(code)
		_, _ = w.Write([]byte(reply))
	}))
	defer server.Close()
	client, err := New(&rest.Config{Host: server.URL, ContentConfig: rest.ContentConfig{ContentType: runtime.ContentTypeJSON}})
	if err != nil {
		t.Fatal(err)
	}
	create := func(namespace string) (string, error) {
		return client.CreatePodCertificateRequest(t.Context(), &certificatesv1.PodCertificateRequest{
			ObjectMeta: metav1.ObjectMeta{Namespace: namespace},
			Spec:       certificatesv1.PodCertificateRequestSpec{SignerName: "a.test/ca", StubPKCS10Request: []byte("stub")},
		}, func() (KeyProof, error) { return KeyProof{[]byte("key"), []byte("proof")}, nil })
	}

	bundles := client.ClusterTrustBundles()
	for _, now := range []release{{"v1alpha1", "proofOfPossession"}, {"v1beta1", "proofOfPossession"}, {"v1beta1", "stubPKCS10Request"}, {"v1", "stubPKCS10Request"}} {
		served.Store(&now)
		if list, err := bundles.List(t.Context(), metav1.ListOptions{}); err != nil || len(list.Items) != 1 || list.Items[0].Spec.TrustBundle != "roots" {
			t.Errorf("%v: listed %v, %v", now, list, err)
		}
		if name, err := create("shop"); name != "req-1" || err != nil {
			t.Errorf("%v: created %q, %v", now, name, err)
		}
		if _, err := create("gone"); fmt.Sprint(err) != "no namespace" {
			t.Errorf("%v: a missing namespace gave %v", now, err)
		}
	}
	served.Store(&release{version: "v2"})
	if _, err := bundles.List(t.Context(), metav1.ListOptions{}); !strings.Contains(fmt.Sprint(err), "serves no version of clustertrustbundles") {
		t.Errorf("an unserved resource gave %v", err)
	}
}
