package objects

import (
	"io"
	"net/http"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"

	"keelson/internal/kube"
)

// busyClaim is a server on which another writer has always edited the claim since it was read.
type busyClaim struct {
	refusal int
	stored  *v1.PersistentVolumeClaim
	patch   string
}

func (b *busyClaim) RoundTrip(request *http.Request) (*http.Response, error) {
	switch request.Method {
	case http.MethodPut:
		return reply(b.refusal, &metav1.Status{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}, Status: metav1.StatusFailure, Code: int32(b.refusal)})
	case http.MethodPatch:
		patch, err := io.ReadAll(request.Body)
		if err != nil {
			return nil, err
		}
		b.patch = string(patch)
	}
	return reply(http.StatusOK, b.stored)
}

func TestOnlyAChangeToItsResizeStopsTheWriteOfAClaimsStatus(t *testing.T) {
	claim := func(state v1.ClaimResourceStatus) *v1.PersistentVolumeClaim {
		return &v1.PersistentVolumeClaim{
			ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "db", UID: "one", ResourceVersion: "1"},
			Status:     v1.PersistentVolumeClaimStatus{AllocatedResourceStatuses: map[v1.ResourceName]v1.ClaimResourceStatus{v1.ResourceStorage: state}},
		}
	}
	before, after := claim(v1.PersistentVolumeClaimNodeResizePending), claim(v1.PersistentVolumeClaimNodeResizeInProgress)
	for _, refusal := range []int{http.StatusConflict, http.StatusForbidden} {
		for stored, written := range map[*v1.PersistentVolumeClaim]bool{before: true, claim(v1.PersistentVolumeClaimControllerResizeInProgress): false} {
			api := &busyClaim{refusal: refusal, stored: stored}
			client, err := kube.New(&rest.Config{Host: "http://api.invalid", Transport: api, ContentConfig: rest.ContentConfig{ContentType: runtime.ContentTypeJSON}})
			if err != nil {
				t.Fatal(err)
			}
			_, err = New(client).UpdateClaimStatus(t.Context(), before, after)
			if (err == nil) != written || strings.Contains(api.patch, "NodeResizeInProgress") != written || strings.Contains(api.patch, "resourceVersion") {
				t.Errorf("after a %d, got %v and the patch %s; want it written: %t", refusal, err, api.patch, written)
			}
		}
	}
}
