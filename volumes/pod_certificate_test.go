package volumes

import (
	"context"
	"errors"
	"maps"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// fakeCertificates gives every source the same pair, or none if the key is "".
type fakeCertificates struct {
	key, chain string
	// found has, by signer, what each tracked source's volume held at first.
	found map[string]string
}

func (c *fakeCertificates) Track(_ context.Context, _ *v1.Pod, _ string, source *v1.PodCertificateProjection, existing func() []byte) {
	if _, tracked := c.found[source.SignerName]; !tracked {
		c.found[source.SignerName] = string(existing())
	}
}

func (c *fakeCertificates) Get(context.Context, types.UID, string, *v1.PodCertificateProjection) (string, string, error) {
	if c.key == "" {
		return "", "", errors.New("the signer has not answered")
	}
	return c.key, c.chain, nil
}

func (c *fakeCertificates) Forget(types.UID) { clear(c.found) }

func TestPodCertificatesAreWrittenAndReadBack(t *testing.T) {
	f := newFixture(t)
	pod := podProjecting(
		v1.VolumeProjection{PodCertificate: &v1.PodCertificateProjection{SignerName: "bundle", CredentialBundlePath: "id.pem"}},
		v1.VolumeProjection{PodCertificate: &v1.PodCertificateProjection{SignerName: "split", KeyPath: "tls/key", CertificateChainPath: "tls/chain"}},
	)
	pod.Spec.SecurityContext.RunAsUser = new(int64(1000))
	f.wantFailure(pod, "needs an API server")
	certificates := &fakeCertificates{found: map[string]string{}}
	f.options.Certificates, f.options.Gates.Given = certificates, map[string]bool{"PodCertificateRequest": false}
	if f.wantFailure(pod, "PodCertificateRequest is off"); len(certificates.found) > 0 {
		t.Error("a certificate was requested with the gate off")
	}
	f.options.Gates.Given = nil
	if f.wantFailure(pod, "has not answered"); len(certificates.found) != 2 {
		t.Errorf("the first source held up the second: %q", certificates.found)
	}
	certificates.key, certificates.chain = "key,", "chain"
	dir := f.start(pod)
	wantText(t, dir+"/id.pem", "key,chain")
	wantText(t, dir+"/tls/key", "key,")
	wantAccess(t, dir+"/tls/key", "-rw------- 1000:0")

	f.restart()
	certificates = &fakeCertificates{found: map[string]string{}}
	f.options.Certificates = certificates
	wantText(t, f.start(pod)+"/tls/chain", "chain")
	if want := map[string]string{"bundle": "key,chain", "split": "key,chain"}; !maps.Equal(certificates.found, want) {
		t.Errorf("a restart found %q, want %q", certificates.found, want)
	}
	if must(t, f.TearDown(t.Context(), pod.UID)); len(certificates.found) > 0 {
		t.Error("the keys outlived the pod")
	}
}
