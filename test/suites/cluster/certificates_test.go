package cluster

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// certificate returns a certificate for an hour from notBefore, in PEM. With a nil key it is a self-signed authority.
func (f *fixture) certificate(name string, key any, notBefore time.Time) string {
	public, signer, err := ed25519.GenerateKey(rand.Reader)
	f.Must(err)
	template := &x509.Certificate{Subject: pkix.Name{CommonName: name}, NotBefore: notBefore, NotAfter: notBefore.Add(time.Hour), BasicConstraintsValid: true}
	if key == nil {
		key, template.IsCA = public, true
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key, signer)
	f.Must(err)
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
}

// certificateRequests waits until the namespace has exactly this many PodCertificateRequests.
func (f *fixture) certificateRequests(count int) (requests []certificatesv1.PodCertificateRequest) {
	f.Helper()
	f.Eventually("the PodCertificateRequests", func() error {
		list, err := client.CertificatesV1().PodCertificateRequests(f.NS).List(f.Ctx, metav1.ListOptions{})
		f.Must(err)
		requests = list.Items
		return labtest.Want(len(requests) == count, "there are %d, want %d", len(requests), count)
	})
	return requests
}

// answer does a signer's part. condition is Issued or Denied.
func (f *fixture) answer(request certificatesv1.PodCertificateRequest, condition string) {
	now, status := time.Now().Truncate(time.Second), &request.Status
	status.Conditions = []metav1.Condition{{Type: condition, Status: metav1.ConditionTrue, Reason: "ByTheTest", LastTransitionTime: metav1.NewTime(now)}}
	if condition == "Issued" {
		stub, err := x509.ParseCertificateRequest(request.Spec.StubPKCS10Request)
		f.Must(err)
		status.CertificateChain = f.certificate(request.Spec.PodName, stub.PublicKey, now)
		status.NotBefore, status.BeginRefreshAt, status.NotAfter = &metav1.Time{Time: now}, &metav1.Time{Time: now.Add(40 * time.Minute)}, &metav1.Time{Time: now.Add(time.Hour)}
	}
	_, err := client.CertificatesV1().PodCertificateRequests(f.NS).UpdateStatus(f.Ctx, &request, metav1.UpdateOptions{})
	f.Must(err)
}

// projectingPod returns an idle pod that has these sources, in YAML, at /tls.
func (f *fixture) projectingPod(name string, sources ...string) *v1.Pod {
	return f.newerPod(name, "volumes: [{name: tls, projected: {sources: ["+strings.Join(sources, ", ")+"]}}]", "volumeMounts: [{name: tls, mountPath: /tls}]")
}

func TestPodCertificatesOutlastATakeoverAndAKill(t *testing.T) {
	f := serial(t)
	f.since(37)
	roots := &certificatesv1.ClusterTrustBundle{ObjectMeta: metav1.ObjectMeta{Name: f.NS}}
	roots.Spec.TrustBundle = f.certificate("root", nil, time.Now())
	bundles := client.CertificatesV1().ClusterTrustBundles()
	roots, err := bundles.Create(f.Ctx, roots, metav1.CreateOptions{})
	f.Must(err)
	f.Cleanup(func() { f.Must(bundles.Delete(f.Ctx, f.NS, metav1.DeleteOptions{})) })

	keyTypes := []string{"RSA3072", "RSA4096", "ECDSAP256", "ECDSAP384", "ECDSAP521", "ED25519"}
	sources := []string{
		"{clusterTrustBundle: {name: " + f.NS + ", path: roots}}",
		"{podCertificate: {signerName: a.test/ca, keyType: ED25519, keyPath: key, certificateChainPath: chain}}",
	}
	for _, keyType := range keyTypes {
		sources = append(sources, fmt.Sprintf("{podCertificate: {signerName: a.test/ca, keyType: %s, credentialBundlePath: %[1]s}}", keyType))
	}
	const allFiles = "cd /tls && cat key chain RSA* EC* ED* | md5sum"
	files := map[*v1.Pod]string{}
	start := func(name string) {
		f.Create(f.projectingPod(name, sources...))
		for _, request := range f.certificateRequests(len(sources) - 1) {
			f.answer(request, "Issued")
		}
		pod := f.Await(name, "Ready", labtest.IsReady)
		f.Must(client.CertificatesV1().PodCertificateRequests(f.NS).DeleteCollection(f.Ctx, metav1.DeleteOptions{}, metav1.ListOptions{}))
		for _, paths := range append(keyTypes, "key chain") {
			text, err := f.Exec(pod, "cd /tls && cat "+paths)
			f.Must(err)
			_, err = tls.X509KeyPair([]byte(text), []byte(text))
			f.Must(err)
		}
		files[pod], err = f.Exec(pod, allFiles)
		f.Must(err)
	}
	// A new trust bundle in the files shows that Keelson has written the volumes since it started.
	assertKept := func() {
		roots.Spec.TrustBundle = f.certificate("root", nil, time.Now())
		roots, err = bundles.Update(f.Ctx, roots, metav1.UpdateOptions{})
		f.Must(err)
		for pod, sum := range files {
			f.Eventually("the new trust bundle", f.Prints(pod, "cat /tls/roots", strings.TrimSpace(roots.Spec.TrustBundle)))
			f.Must(f.Prints(pod, allFiles, sum)())
			f.AssertUndisturbed(pod)
		}
		f.certificateRequests(0)
	}

	f.StopAgent(node1, syscall.SIGTERM)
	f.Must(node1.Start(f.Ctx, lab.Agent{Kind: lab.Stock}))
	start("from-stock")
	f.StopAgent(node1, syscall.SIGTERM)
	f.StartAgent(node1)
	start("from-keelson")
	assertKept()
	f.StopAgent(node1, syscall.SIGKILL)
	f.StartAgent(node1)
	assertKept()
	assertKept()
}

func TestAPodThatWaitsForASignerSaysSo(t *testing.T) {
	f := parallel(t)
	f.since(37)
	pod := f.Create(f.projectingPod("unsigned", "{podCertificate: {signerName: a.test/ca, keyType: ED25519, credentialBundlePath: id}}"))
	requests := client.CertificatesV1().PodCertificateRequests(f.NS)
	f.Must(requests.Delete(f.Ctx, f.certificateRequests(1)[0].Name, metav1.DeleteOptions{}))
	request := f.certificateRequests(1)[0]
	assertSays := func(cause, remedy string) {
		f.Await(pod.Name, "the waiting message", func(pod *v1.Pod) bool {
			waiting := labtest.StatusOf(pod, "app").State.Waiting
			return waiting != nil && strings.Contains(waiting.Message, `"a.test/ca"`) && strings.Contains(waiting.Message, cause)
		})
		f.Eventually("keelson why", func() error {
			out, _ := node1.Command(f.Ctx, keelson, "why", "-n", f.NS, pod.Name).CombinedOutput() // it fails for a pod that is stuck
			text := strings.Join(strings.Fields(string(out)), " ")
			return labtest.Want(strings.Contains(text, cause) && strings.Contains(text, remedy), "it says %s", out)
		})
	}
	assertSays("has not answered PodCertificateRequest "+f.NS+"/"+request.Name, "start the controller of that signer")
	f.answer(request, "Denied")
	f.AwaitEvent(pod.Name, "Denied", "ByTheTest")
	assertSays(request.Name+" was denied", "create the pod again")
	if sandboxes, _ := f.InRuntime(node1, pod); len(sandboxes) > 0 {
		t.Error("the pod holds a sandbox while it waits")
	}
	f.Delete(pod.Name, 1)
	f.AwaitGone(pod.Name)
}
